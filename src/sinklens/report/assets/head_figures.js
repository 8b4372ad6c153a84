// The Plotly figures of one head on one prompt. A report has too many heads to store them drawn.
const HeadFigures = (() => {
  const COLOURS = ["#0072B2", "#D5401A"]; // plain, filled
  const GREY = "#6B7280";
  const MAX_ARROWS = 150;
  const asText = (text) => text.replace(/[&<>$]/g, (sign) => `&#${sign.charCodeAt(0)};`);
  const titled = (text, more) => ({ title: { text }, ...more });
  const columns = (points) => ({ x: points.map(([x]) => x), y: points.map(([, y]) => y) });

  function profile({ labels, tokens, filler: [start, stop] }, packed, first) {
    const weights = packed.map(Csv.list);
    const curve = (run, isKept, more) => {
      const kept = [...weights[run].keys()].filter(isKept);
      const points = kept.map((position, at) => [at, weights[run][position], position]).filter((point) => point[2] >= first);
      return {
        ...columns(points),
        text: points.map((point) => asText(tokens[run][point[2]])),
        name: labels[run],
        mode: "lines",
        line: { color: COLOURS[run], width: 1.3 },
        fill: "tozeroy",
        fillcolor: `${COLOURS[run]}33`,
        hovertemplate: "%{text}: %{y:.3g}<extra></extra>",
        ...more,
      };
    };
    const bottom = { xref: "x2", yref: "y2 domain" };
    const edges = { x0: start - 0.5, x1: stop - 0.5, y0: 0, y1: 1 };
    return {
      data: [
        curve(0, () => true),
        curve(1, (at) => at < start || at >= stop),
        curve(1, () => true, { xaxis: "x2", yaxis: "y2", showlegend: false }),
      ],
      layout: {
        hovermode: "x",
        xaxis: titled("Token position, filler cut out"),
        xaxis2: titled("Token position", { anchor: "y2" }),
        yaxis: titled("Attention", { domain: [0.66, 1], rangemode: "tozero" }),
        yaxis2: titled("Attention", { domain: [0, 0.34], rangemode: "tozero", anchor: "x2" }),
        shapes: [{ ...bottom, ...edges, fillcolor: `${GREY}22`, line: { color: GREY, dash: "dash", width: 1 } }],
        annotations: [
          { ...bottom, x: (start + stop) / 2, y: 1, yanchor: "bottom", showarrow: false, text: "filler", font: { size: 11, color: GREY } },
        ],
      },
    };
  }

  // The convex hull, by Andrew's monotone chain, as a closed ring.
  function outline(points) {
    const turnsLeft = ([ax, ay], [bx, by], [x, y]) => (bx - ax) * (y - ay) > (by - ay) * (x - ax);
    const side = (ordered) =>
      ordered.reduce((chain, point) => {
        while (chain.length > 1 && !turnsLeft(chain.at(-2), chain.at(-1), point)) chain.pop();
        return [...chain, point];
      }, []);
    const sorted = points.toSorted((a, b) => a[0] - b[0] || a[1] - b[1]);
    return [...side(sorted), ...side(sorted.toReversed())];
  }

  function plane({ labels, tokens }, { points: packed, variance }) {
    const points = packed.map(Csv.list);
    const stride = Math.ceil(points[0].length / MAX_ARROWS);
    const thinned = (values) => values.filter((_, at) => at % stride === 0);
    const [tails, tips] = points.map(thinned);
    const extent = Math.max(...Object.values(columns(points.flat())).map((all) => Math.max(...all) - Math.min(...all)));
    // An arrowhead longer than its shaft would overstate the move.
    const headSize = ([x, y], at) => (Math.hypot(tips[at][0] - x, tips[at][1] - y) > 0.025 * extent ? 8 : 0);
    const quiet = { showlegend: false, hoverinfo: "skip" };
    const outlines = points.map((all, run) => ({
      ...columns(outline(all)),
      ...quiet,
      name: `outline, ${labels[run]}`,
      mode: "lines",
      line: { color: COLOURS[run], width: 1.2, dash: run ? "solid" : "dash" },
      fill: "toself",
      fillcolor: `${COLOURS[run]}10`,
    }));
    const arrows = {
      ...columns(tails.flatMap((tail, at) => [tail, tips[at], [null, null]])),
      ...quiet,
      name: "displacement",
      mode: "lines+markers",
      line: { color: `${GREY}8c`, width: 0.8 },
      marker: { symbol: "arrow", angleref: "previous", standoff: 3, color: GREY, opacity: 1, line: { width: 0 }, size: tails.flatMap((tail, at) => [0, headSize(tail, at), 0]) },
    };
    const crosses = [tails, tips].map((drawn, run) => ({
      ...columns(drawn),
      name: labels[run],
      text: thinned(tokens).map(asText),
      meta: { axes: { x: "PC 1", y: "PC 2" }, columns: { token: thinned(tokens) } },
      mode: "markers",
      marker: { symbol: "x-thin", size: 6, line: { color: COLOURS[run], width: 1.5 } },
      hovertemplate: "%{text}<extra></extra>",
    }));
    const axis = (at) => `PC ${at + 1}${variance[at] === null ? "" : ` (${Math.round(100 * variance[at])}% of variance)`}`;
    const thinning = stride > 1 ? `; ${tails.length} of ${points[0].length} tokens drawn` : "";
    return {
      data: [...outlines, arrows, ...crosses],
      // Equal scales, or the arrows' lengths and angles would mislead.
      layout: { xaxis: titled(axis(0) + thinning), yaxis: titled(axis(1), { scaleanchor: "x", showgrid: false }) },
    };
  }

  // What circuitsvis shows on a canvas, as a figure that can be saved.
  function patterns(runs, weights, name) {
    const layout = {
      margin: { t: 40 },
      annotations: [],
      coloraxis: { colorscale: [[0, "white"], [1, COLOURS[0]]], cmin: 0, cmax: Viewer.darkest(), colorbar: titled("Attention", { thickness: 12, outlinewidth: 0 }) },
    };
    const data = runs.map(({ label, tokens, starts }, run) => {
      const [number, left] = run ? ["2", 0.55] : ["", 0];
      const ticks = { tickvals: [...tokens.keys()], ticktext: tokens.map((token, at) => `${asText(token)} (${starts[at]})`), tickfont: { size: 8 }, showgrid: false };
      layout[`xaxis${number}`] = titled("Key", { ...ticks, domain: [left, left + 0.45], anchor: `y${number}`, tickangle: -90 });
      layout[`yaxis${number}`] = titled("Query", { ...ticks, anchor: `x${number}`, autorange: "reversed" });
      layout.annotations.push({ text: `${name}, ${label}`, xref: "paper", yref: "paper", x: left + 0.225, y: 1, xanchor: "center", yanchor: "bottom", showarrow: false });
      const z = weights[run].map((row) => tokens.map((_, key) => (key in row ? row[key] / Viewer.STEPS : null)));
      return { type: "heatmap", z, coloraxis: "coloraxis", xaxis: `x${number}`, yaxis: `y${number}` };
    });
    return { data, layout };
  }

  // A folded cell stands for several positions, so each cell has its first and its last.
  function patternRows(runs, weights) {
    const header = ["query", "key"].flatMap((side) => [`${side} position`, `${side} last position`, `${side} token`]);
    const rows = runs.flatMap(({ label, tokens, starts }, run) => {
      const cell = (at) => [starts[at], starts[at + 1] - 1, tokens[at]];
      return weights[run].flatMap((row, query) => row.map((steps, key) => [label, ...cell(query), ...cell(key), steps / Viewer.STEPS]));
    });
    return [["condition", ...header, "attention"], ...rows];
  }

  return { profile, plane, patterns, patternRows };
})();
