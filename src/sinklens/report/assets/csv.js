// The numbers of a figure or a table, as a CSV file that is safe to open in a spreadsheet.
const Csv = (() => {
  const ARRAYS = {
    f8: Float64Array, f4: Float32Array, i4: Int32Array, u4: Uint32Array,
    i2: Int16Array, u2: Uint16Array, i1: Int8Array, u1: Uint8Array,
  };

  // The rules of results/csv.py: an apostrophe goes before text that could run as a formula.
  function field(value) {
    if (Number.isSafeInteger(value)) return value;
    // Fifteen digits, as in cells.py.
    if (typeof value === "number") return Number.isFinite(value) ? +value.toPrecision(15) : "";
    let safe = String(value ?? "").replace(/;(?="*[-=+@－＝＋＠])/g, ";'");
    const isFormula = /^([\t\r\n]|\s*[-=+@－＝＋＠])/.test(safe) && !/^-\d+(\.\d+)?$/.test(safe);
    if (isFormula) safe = `'${safe}`;
    return /[",\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
  }

  const text = (rows) => rows.map((row) => `${row.map(field).join(",")}\r\n`).join("");

  // Plotly's JSON holds a NumPy array as base64.
  function list(values) {
    if (!values?.bdata) return Array.isArray(values) ? values : [];
    const bytes = Uint8Array.from(atob(values.bdata), (byte) => byte.charCodeAt(0));
    const flat = [...new ARRAYS[values.dtype](bytes.buffer)];
    const [rows, width] = String(values.shape ?? "").split(",").map(Number);
    if (!width) return flat;
    return Array.from({ length: rows }, (_, row) => flat.slice(row * width, (row + 1) * width));
  }

  // Labels are in Plotly's markup, in which users' text is escaped.
  function plain(label) {
    if (Array.isArray(label)) return label.map(plain);
    if (typeof label !== "string" || !/[<&]/.test(label)) return label;
    const markup = `<body>${label.replaceAll("<br>", " ")}`;
    return new DOMParser().parseFromString(markup, "text/html").body.textContent;
  }

  function axisOf(trace, layout, letter) {
    const axis = layout[`${letter}axis${trace[`${letter}axis`]?.slice(1) ?? ""}`] ?? {};
    const [ticks, names] = [list(axis.tickvals), list(axis.ticktext)];
    const label = (value) => plain(axis.type === "category" ? value : (names[ticks.indexOf(value)] ?? value));
    // Of panels side by side, only the first may carry the title.
    const title = trace.meta?.axes?.[letter] ?? plain(axis.title?.text ?? layout[`${letter}axis`]?.title?.text);
    return { title, domain: axis.domain ?? [0, 1], label };
  }

  // A panel's title is the nearest annotation above it, less any remark in italics.
  function panelOf(layout, { domain: [left, right] }, { domain: [, top] }) {
    const above = (layout.annotations ?? []).filter(
      ({ x, y, xref, yref }) => xref === "paper" && yref === "paper" && x > left && x < right && y > top - 0.01,
    );
    return plain(above.sort((a, b) => a.y - b.y)[0]?.text?.split("<br><i>")[0] ?? layout.title?.text);
  }

  // A band is drawn out along its lower edge and back along its upper one.
  function bandOf(trace, data) {
    const band = data.find(({ meta, xaxis }) => meta?.band_of && meta.band_of === trace.name && xaxis === trace.xaxis);
    const [xs, ys] = [band?.x, band?.y].map(list);
    return new Map(xs.slice(0, xs.length / 2).map((x, at) => [x, [ys[at], ys.at(-1 - at)]]));
  }

  // Each record maps a column's name to its value. A trace's `meta` can name its `axes`, and give
  // further `columns`, with a value for each point or cell, in place of its labels.
  function records(trace, { data, layout }) {
    const [across, down] = ["x", "y"].map((letter) => axisOf(trace, layout, letter));
    // What is written on a cell or a bar is a mark, or its number rounded.
    const hovered = trace.hovertext ?? (trace.z || trace.type === "bar" ? [] : trace.text);
    const columns = Object.entries(trace.meta?.columns ?? { label: plain(hovered) });
    const further = (pick) => Object.fromEntries(columns.map(([name, values]) => [name, pick(list(values))]));
    // Points that are drawn beside each other keep their true place in `meta`.
    const [xs, ys] = [trace.meta?.x ?? trace.x, trace.y].map(list);
    const panel = panelOf(layout, across, down);
    const place = (x, y) => ({ [across.title ?? "x"]: across.label(x), [down.title ?? "y"]: down.label(y) });
    if (trace.z) {
      const title = plain((trace.colorbar ?? layout.coloraxis?.colorbar)?.title?.text) || "value";
      return list(trace.z).flatMap((cells, i) =>
        list(cells).map((z, j) => ({
          panel,
          ...place(xs[j] ?? j, ys[i] ?? i),
          // A map with no colour bar has codes for values.
          [title]: trace.showscale === false ? null : z,
          ...further((values) => values[i]?.[j]),
        })),
      );
    }
    const [up, below] = [trace.error_y?.array, trace.error_y?.arrayminus ?? trace.error_y?.array].map(list);
    const band = bandOf(trace, data);
    return ys.flatMap((y, at) => {
      if (y === null || Number.isNaN(y)) return [];
      const [low, high] = band.get(xs[at]) ?? (Number.isFinite(up[at]) ? [y - below[at], y + up[at]] : []);
      return [{ panel, series: plain(trace.name), ...place(xs[at] ?? at, y), low, high, ...further((values) => values[at]) }];
    });
  }

  function ofFigure(figure) {
    // Bands, outlines, arrows, marks and nameless lines only guide the eye.
    const isGuide = ({ fill, marker, meta, name, hoverinfo }) =>
      fill === "toself" || marker?.symbol === "arrow" || meta?.is_mark || (!name && hoverinfo === "skip");
    const measured = figure.data.filter((trace) => !isGuide(trace));
    const rows = measured.flatMap((trace) => records(trace, figure));
    const names = [...new Set(rows.flatMap(Object.keys))].filter((name) => rows.some((row) => field(row[name]) !== ""));
    return [names, ...rows.map((row) => names.map((name) => row[name]))];
  }

  // A table comes with its rows, which cells.py made.
  const ofTable = (table) => JSON.parse(table.closest("figure").querySelector("script").textContent);

  return { list, text, ofFigure, ofTable };
})();
