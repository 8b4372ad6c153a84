// Mounts one head's circuitsvis views on demand. Defines window.openHead and hasPattern.
(() => {
  const viewer = document.getElementById("viewer");
  const { runs, colour, steps, first, patterns, export: figure } = JSON.parse(
    document.getElementById("viewer-data").textContent,
  );
  const [layerPicker, headPicker, darkestPicker] = viewer.querySelectorAll("select");
  const status = viewer.querySelector("[role=status]");
  const slots = viewer.querySelectorAll(".pattern");
  const exportButton = viewer.querySelector(".export");
  let latestRequest = 0;

  function loadCircuitsVis() {
    if (window.CircuitsVis) return;
    const script = document.createElement("script");
    script.textContent = document.getElementById("viewer-library").textContent;
    document.head.append(script);
  }

  // Undoes pack_heads in viewer/patterns.py: each run's rows, up to the diagonal.
  async function unpack(packed) {
    const deflated = new Blob([Uint8Array.from(atob(packed), (byte) => byte.charCodeAt(0))]);
    const inflated = deflated.stream().pipeThrough(new DecompressionStream("deflate"));
    const bytes = new Uint8Array(await new Response(inflated).arrayBuffer());
    let at = 0;
    const next = () => (bytes[at] + 256 * bytes[bytes.length / 2 + at++]) / steps;
    return runs.map(({ tokens }) => tokens.map((_, query) => Array.from({ length: query + 1 }, next)));
  }

  // circuitsvis takes time for every cell it is given, and skips the holes of a sparse array.
  function withoutZeros(row) {
    const sparse = [];
    row.forEach((weight, key) => {
      if (weight > 0) sparse[key] = weight;
    });
    return sparse;
  }

  async function show(layer, head) {
    const request = ++latestRequest;
    const packed = patterns[`${layer}.${head}`];
    layerPicker.value = layer;
    headPicker.value = head;
    delete viewer.dataset.shown;
    for (const slot of slots) slot.replaceChildren();
    if (exportButton) exportButton.disabled = !packed;
    status.textContent = packed ? "" : `Layer ${layer}, head ${head} is not included in this page.`;
    if (!packed) return;

    const weights = await unpack(packed);
    if (request !== latestRequest) return;
    loadCircuitsVis();
    runs.forEach(({ tokens }, run) => {
      // circuitsvis makes a new React root on each call, so each needs a new element.
      const mount = slots[run].appendChild(document.createElement("div"));
      mount.id = `pattern-${request}-${run}`;
      CircuitsVis.render(mount.id, CircuitsVis.AttentionPattern, {
        // circuitsvis strips white space from its labels.
        tokens: tokens.map((token) => token.replaceAll(" ", "·").replaceAll("\n", "↵")),
        attention: weights[run].map(withoutZeros),
        maxValue: Number(darkestPicker.value),
        positiveColor: colour,
      });
    });
    viewer.dataset.shown = `${layer}.${head}`;
  }

  async function exportSvg() {
    const [layer, head] = [layerPicker.value, headPicker.value];
    const weights = await unpack(patterns[`${layer}.${head}`]);
    const { data, layout } = structuredClone(figure);
    runs.forEach(({ tokens, label }, run) => {
      data[run].z = weights[run].map((row) => tokens.map((_, key) => row[key] ?? null));
      layout.annotations[run].text = `Layer ${layer}, head ${head}, ${label}`;
    });
    layout.coloraxis.cmax = Number(darkestPicker.value);
    if (layout.coloraxis.cmax < 1) layout.coloraxis.colorbar.title.text += " (clipped at the top)";
    await Plotly.downloadImage(
      { data, layout },
      { format: "svg", filename: `layer-${layer}-head-${head}`, width: 1200, height: layout.height },
    );
  }

  window.hasPattern = (layer, head) => `${layer}.${head}` in patterns;
  window.openHead = (layer, head) => {
    viewer.scrollIntoView({ block: "center" });
    return show(layer, head);
  };

  for (const link of document.querySelectorAll("a[data-head]")) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      openHead(...link.dataset.head.split("."));
    });
  }

  [layerPicker.value, headPicker.value] = first;
  viewer.addEventListener("change", () => show(layerPicker.value, headPicker.value));
  exportButton?.addEventListener("click", exportSvg);
  new IntersectionObserver((entries) => {
    if (!latestRequest && entries.some((entry) => entry.isIntersecting)) show(...first);
  }).observe(viewer);
})();
