// The numbers of a figure or a table, as a CSV file that is safe to open in a spreadsheet.
const Csv = (() => {
  const ARRAYS = {
    f8: Float64Array, f4: Float32Array, i4: Int32Array, u4: Uint32Array,
    i2: Int16Array, u2: Uint16Array, i1: Int8Array, u1: Uint8Array,
  };

  // The rules of results/csv.py: an apostrophe goes before text that could run as a formula.
  function field(value) {
    if (typeof value === "number") return Number.isFinite(value) ? +value.toPrecision(7) : "";
    let text = String(value ?? "").replace(/;(?="*[-=+@－＝＋＠])/g, ";'");
    const isFormula = /^([\t\r\n]|\s*[-=+@－＝＋＠])/.test(text) && !/^-\d+(\.\d+)?$/.test(text);
    if (isFormula) text = `'${text}`;
    return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  }

  function save(name, rows) {
    const text = rows.map((row) => `${row.map(field).join(",")}\r\n`).join("");
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
    link.download = `${name}.csv`;
    link.click();
    URL.revokeObjectURL(link.href);
  }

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
    if (typeof label !== "string" || !/[<&]/.test(label)) return label;
    const markup = `<body>${label.replaceAll("<br>", " ")}`;
    return new DOMParser().parseFromString(markup, "text/html").body.textContent;
  }

  function axisOf(trace, layout, letter) {
    const axis = layout[`${letter}axis${trace[`${letter}axis`]?.slice(1) ?? ""}`] ?? {};
    const [ticks, names] = [list(axis.tickvals), list(axis.ticktext)];
    const named = (value) => plain(names[ticks.indexOf(value)] ?? value);
    return { title: plain(axis.title?.text), domain: axis.domain ?? [0, 1], named };
  }

  // A panel's title is the nearest annotation above it.
  function panelOf(layout, { domain: [left, right] }, { domain: [, top] }) {
    const above = (layout.annotations ?? []).filter(
      ({ x, y, xref, yref }) => xref === "paper" && yref === "paper" && x > left && x < right && y > top - 0.01,
    );
    return plain(above.sort((a, b) => a.y - b.y)[0]?.text);
  }

  function traceRows(trace, layout) {
    const [across, down] = ["x", "y"].map((letter) => axisOf(trace, layout, letter));
    const [xs, ys, labels] = [trace.x, trace.y, trace.hovertext ?? trace.text].map(list);
    const about = [panelOf(layout, across, down), plain(trace.name ?? trace.legendgroup)];
    const row = (x, y, ...rest) => [...about, across.title, across.named(x), down.title, down.named(y), ...rest];
    if (trace.z) {
      return list(trace.z).flatMap((cells, i) =>
        list(cells).map((z, j) => row(xs[j] ?? j, ys[i] ?? i, z, null, null, plain(labels[i]?.[j]))),
      );
    }
    const errors = trace.error_y ?? trace.error_x;
    const [centres, up, below] = [trace.error_y ? ys : xs, list(errors?.array), list(errors?.arrayminus ?? errors?.array)];
    return ys.flatMap((y, at) =>
      y === null || Number.isNaN(y)
        ? []
        : [row(xs[at] ?? at, y, null, centres[at] - below[at], centres[at] + up[at], plain(labels[at]))],
    );
  }

  function ofFigure({ data, layout }) {
    const header = ["panel", "series", "x_axis", "x", "y_axis", "y", "value", "low", "high", "label"];
    const rows = data.flatMap((trace) => traceRows(trace, layout));
    const used = header.map((_, at) => rows.some((row) => field(row[at]) !== ""));
    return [header, ...rows].map((row) => row.filter((_, at) => used[at]));
  }

  function ofTable(table) {
    const value = ({ dataset, textContent }) => ("value" in dataset ? parseFloat(dataset.value) : textContent);
    return [...table.rows].map((row) => [...row.cells].map(value));
  }

  return { save, ofFigure, ofTable };
})();
