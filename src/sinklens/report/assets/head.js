// Fills the head's page from the address, #layer=3&head=5&prompt=1. Its data is head/page.py's.
(() => {
  const view = document.getElementById("head");
  const find = (selector) => view.querySelector(selector);
  const [pickers, skip, patternPart] = ["form", "[name=skip]", "[data-part=pattern]"].map(find);
  // The address keeps these too, as in &skip=1&darkest=0.1, where they differ from the page's own.
  const settings = [...view.querySelectorAll("[name=skip], [name=darkest], [name=fit]")];
  const valueOf = (setting) => (setting.type === "checkbox" ? String(Number(setting.checked)) : setting.value);
  const defaults = new Map(settings.map((setting) => [setting, valueOf(setting)]));
  let data, query, savePatterns, showProfile;
  let latest = 0;
  let isByKeyboard = false;

  // Tokens and the names of relations can hold markup, so text only ever goes in as text.
  function add(parent, tag, textContent = "", className = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { textContent, className }));
  }

  async function unpack(packed) {
    if (!packed) return null;
    const deflated = new Blob([Uint8Array.from(atob(packed), (byte) => byte.charCodeAt(0))]);
    return new Response(deflated.stream().pipeThrough(new DecompressionStream("deflate"))).json();
  }

  function explain(sentence, code) {
    add(find(".missing"), "p", sentence, "note");
    if (code) add(find(".missing"), "pre", code);
  }

  function showTable({ title, caption, columns, rows, csv }, name, holder) {
    const figure = add(find(holder), "figure", "", columns.length > 4 ? "whole" : "");
    add(figure, "h3", title);
    const table = add(add(figure, "div", "", "scroll"), "table");
    table.dataset.name = `${name}-${title.toLowerCase().replace(/\W+/g, "-")}`;
    const header = table.createTHead().insertRow();
    for (const column of columns) add(header, "th", column);
    const body = table.createTBody();
    for (const cells of rows) {
      const row = body.insertRow();
      for (const cell of cells) add(row, "td", cell);
    }
    const figcaption = add(figure, "figcaption", `${caption} `);
    if (!csv) return;
    const script = Object.assign(document.createElement("script"), { type: "application/json" });
    figure.appendChild(script).textContent = JSON.stringify(csv);
    add(add(figcaption, "span", "", "downloads"), "button", "CSV").dataset.save = "csv";
  }

  const styled = (figure) => figure && { ...figure, layout: { ...figure.layout, template: data.template } };

  function showChart(part, name, figure, title) {
    find(`[data-part=${part}]`).hidden = !figure;
    return Charts.replace(find(`[data-part=${part}] .paper`), `${name}-${part}`, styled(figure), title);
  }

  function showPatterns(name, title, runs, weights) {
    if (!patternPart) return;
    patternPart.hidden = !weights;
    Viewer.show(weights ? runs : [], weights);
    savePatterns = (format) =>
      format === "csv"
        ? Charts.saveRows(`${name}-pattern`, HeadFigures.patternRows(runs, weights))
        : Charts.saveDrawing(`${name}-pattern`, styled(HeadFigures.patterns(runs, weights, title)), 1800, 900);
  }

  function explainGaps({ layer, head, prompt }, example, drawn) {
    const measure = `attention = sl.measure_attention(model, [pairs[${parseInt(prompt) || 0}]], layers=[${layer}])\nsl.figures.head_view(attention, ${layer}, ${head})`;
    const labels = Object.keys(data.examples);
    if (!labels.length) return;
    if (data.run.includes(Number(layer)) && !data.drawable.includes(Number(layer))) {
      explain(`Layer ${layer} has no values: some models have layers with no attention pattern.`);
    } else if (!example) {
      explain(`Prompt ${prompt} has no figures: the run stored them only for its examples (prompts ${labels.join(", ")}). To draw it:`, measure);
    } else if (!data.drawable.includes(Number(layer))) {
      explain(`Layer ${layer} was not measured on prompts. To draw it:`, measure);
    } else if (!drawn) {
      const at = labels.indexOf(prompt);
      const calls = [
        'run = sl.load_run("DIR")',
        example.pattern && `sl.figures.head_view(run["attention"], ${layer}, ${head}, prompt=${prompt})`,
        example.profile && `sl.figures.profile(run["attention"], [(${layer}, ${head})], example=${at})`,
        example.plane && `sl.figures.displacement_plane(run["displacement"], [(${layer}, ${head})], example=${at})`,
      ];
      explain("To stay small, this file has figures only for the heads that the filler affects most. To draw this one:", calls.filter(Boolean).join("\n"));
    } else if (patternPart && !example.pattern) {
      explain(`The run stored no attention patterns for prompt ${prompt}. To draw them:`, measure);
    }
  }

  async function show() {
    data ??= JSON.parse(document.getElementById("head-data").textContent);
    const request = ++latest;
    const chosen = Object.fromEntries(Object.entries(data.first).map(([key, first]) => [key, query.get(key) || String(first)]));
    const { layer, head, prompt } = chosen;
    const [name, title] = [`layer-${layer}-head-${head}`, `Layer ${layer}, head ${head}`];

    // The last head goes before this one's name comes, and the page keeps its height meanwhile.
    view.style.minHeight = `${view.offsetHeight}px`;
    delete view.dataset.shown;
    for (const part of [".about", ".missing", ".leading", ".tables"]) find(part).replaceChildren();
    showProfile = null;
    for (const part of ["profile", "plane"]) showChart(part);
    showPatterns();
    find("h2").textContent = title;
    for (const picker of pickers.elements) picker.value = chosen[picker.name];
    Object.assign(find(".to-prompt"), { href: `#${new URLSearchParams({ prompt })}`, hidden: !prompt });

    const own = (table, key) => (Object.hasOwn(table, key) ? table[key] : null);
    const key = `${layer}.${head}`;
    const packs = [own(data.facts, layer), data.mappings[key], own(data.examples, prompt), data.drawings[`${key}.${prompt}`]];
    const [ofLayer, mappings, example, drawn] = await Promise.all(packs.map(unpack));
    if (request !== latest) return;

    const facts = ofLayer && own(ofLayer, head);
    if (facts) {
      find(".about").textContent = facts.about;
      explainGaps(chosen, example, drawn);
      // A reader who comes from the map of types gets the type's evidence first.
      const ofType = [mappings, ...facts.tables.filter(({ title }) => title.startsWith("Type"))];
      const leading = query.get("evidence") === "type" ? ofType.filter(Boolean) : [];
      for (const table of leading) showTable(table, name, ".leading");
      for (const table of [...facts.tables, mappings]) {
        if (table && !leading.includes(table)) showTable(table, name, ".tables");
      }
      if (!mappings && data.withEvidence.includes(Number(layer))) {
        explain("To stay small, this file leaves out the tokens behind this head's type. To list them:", "sinklens labels DIR --out sheet.csv");
      }
    } else explain(`${title} is not in this report.`);
    const [stem, ofPrompt] = [`${name}-prompt-${prompt}`, `${title}, prompt ${prompt}`];
    showPatterns(stem, ofPrompt, example?.pattern, drawn?.pattern);
    showProfile = () =>
      showChart("profile", stem, drawn?.profile && HeadFigures.profile(example.profile, drawn.profile, Number(skip.checked)), ofPrompt);
    await Promise.all([showProfile(), showChart("plane", stem, drawn?.plane && HeadFigures.plane(example.plane, drawn.plane), ofPrompt)]);
    if (request !== latest) return;
    view.style.minHeight = "";
    view.dataset.shown = key;
  }

  function address() {
    const named = new URLSearchParams({ ...Object.fromEntries(query), ...Object.fromEntries(new FormData(pickers)) });
    for (const setting of settings) {
      if (named.has(setting.name) || valueOf(setting) !== defaults.get(setting)) named.set(setting.name, valueOf(setting));
    }
    return `#${named}`;
  }

  // This fires no event, so the page stays as it is, and the focus with it.
  const rewriteAddress = () => history.replaceState(history.state, "", address());

  view.addEventListener("open", ({ detail }) => {
    query = detail;
    for (const setting of settings.filter(({ name }) => query.has(name))) {
      const value = query.get(setting.name);
      if (setting.type === "checkbox") setting.checked = value === "1";
      else if ([...setting.options].some((option) => option.value === value)) setting.value = value;
    }
    show();
    // Settings last from one head to the next, whichever link leads there.
    const isUnsaid = (setting) => !query.has(setting.name) && valueOf(setting) !== defaults.get(setting);
    if (settings.some(isUnsaid)) rewriteAddress();
  });
  for (const setting of settings) setting.addEventListener("change", rewriteAddress);
  skip.addEventListener("change", () => showProfile?.());
  // The keys pass through every entry of a list on their way, and Back should not.
  pickers.addEventListener("keydown", () => (isByKeyboard = true));
  pickers.addEventListener("pointerdown", () => (isByKeyboard = false));
  pickers.addEventListener("change", () => (isByKeyboard ? location.replace(address()) : location.assign(address())));
  patternPart?.addEventListener("click", ({ target }) => target.dataset.save && savePatterns(target.dataset.save));
})();
