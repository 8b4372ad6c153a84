// One head's patterns, plain and filled, drawn by circuitsvis.
const Viewer = (() => {
  const STEPS = 1000; // as in viewer/patterns.py
  const viewer = document.getElementById("viewer");
  const holder = viewer.querySelector(".runs");
  const darkest = viewer.querySelector("[name=darkest]");
  let shown = [[], []];
  let mounts = 0;

  // Tokens can hold markup, so text only ever goes in as text.
  function add(parent, tag, className = "", textContent = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
  }

  function loadCircuitsVis() {
    if (!window.CircuitsVis) add(document.head, "script", "", document.getElementById("viewer-library").textContent);
  }

  // circuitsvis takes time for every cell it is given, and skips the holes of a sparse array.
  function withoutZeros(row) {
    const sparse = [];
    row.forEach((steps, key) => {
      if (steps) sparse[key] = steps / STEPS;
    });
    return sparse;
  }

  function drawRun({ label, tokens, starts, filler: [start, stop] }, weights) {
    const run = add(holder, "div", "run");
    for (const [name, value] of Object.entries({ cells: tokens.length, start, stop })) {
      run.style.setProperty(`--${name}`, value);
    }
    add(run, "h4", "", label);
    // circuitsvis's own axes skip most labels and cannot mark any, so these take their place.
    for (const side of ["queries", "keys"]) {
      const axis = add(run, "div", side);
      tokens.forEach((token, at) => (add(axis, "span", at >= start && at < stop ? "filler" : "", token).title = token));
    }
    const pattern = add(run, "div", "pattern");
    if (stop > start) add(pattern, "div", "filler-band");
    function readOut({ clientX, clientY }) {
      const { x, y, width } = pattern.getBoundingClientRect();
      const [key, query] = [clientX - x, clientY - y].map((at) => Math.floor((at / width) * tokens.length));
      const steps = weights[query]?.[key];
      readout.textContent = steps === undefined ? "" : `${tokens[query]} (${starts[query]}) → ${tokens[key]} (${starts[key]}): ${steps / STEPS}`;
      // Above the pointer and within the frame, since a phone shows only a part of the pattern.
      const frame = holder.getBoundingClientRect();
      const left = Math.max(frame.left, Math.min(clientX - readout.offsetWidth / 2, frame.right - readout.offsetWidth));
      readout.style.translate = `${left - x}px ${Math.max(frame.top, clientY - 44) - y}px`;
    }
    // A finger that taps does not move, and leaves as it lifts.
    for (const type of ["pointermove", "pointerdown"]) pattern.addEventListener(type, readOut);
    pattern.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" && readout.replaceChildren());
    // circuitsvis makes a new React root on each call, so each needs a new element.
    const mount = Object.assign(add(pattern, "div"), { id: `pattern-${++mounts}` });
    const readout = add(pattern, "output");
    CircuitsVis.render(mount.id, CircuitsVis.AttentionPattern, {
      tokens,
      attention: weights.map(withoutZeros),
      maxValue: Number(darkest.value),
      positiveColor: "#0072B2", // one for both runs, so that equal weights look equal
      showAxisLabels: false,
    });
  }

  // `weights` holds, for each of `runs`, the rows of its pattern up to the diagonal.
  function show(runs, weights) {
    shown = [runs, weights];
    holder.replaceChildren();
    if (runs.length) loadCircuitsVis();
    runs.forEach((run, at) => drawRun(run, weights[at]));
  }

  darkest.addEventListener("change", () => show(...shown));
  return { show, STEPS, darkest: () => Number(darkest.value) };
})();
