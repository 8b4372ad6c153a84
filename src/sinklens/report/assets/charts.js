// Draws each Plotly figure when it nears the screen, and saves figures and tables.
const Charts = (() => {
  const DOUBLE_CLICK_MS = 400;
  const HEAD_MAP = "layer-by-head"; // as in charts.py
  const figures = new WeakMap();
  const drawings = new WeakMap();
  const hasHeadPages = Boolean(document.getElementById("head"));
  let leaving;

  const namedHead = (text) => /^(?:.*<br>)?Layer (\d+), head (\d+)/.exec(text)?.slice(1);
  const addressOf = ([layer, head]) => `#layer=${layer}&head=${head}`;

  // After a pause, since the first half of a double click, which resets the zoom, is a click too.
  function leaveFor(address) {
    clearTimeout(leaving);
    if (address) leaving = setTimeout(() => location.assign(address), DOUBLE_CLICK_MS);
  }

  // Maps each panel's title that names a head to that head's page. On a page of several runs,
  // `meta.runs` says which run each such panel shows, or gives one for them all.
  function linksOfTitles(chart, { annotations = [], meta }) {
    const reports = JSON.parse(chart.closest("[data-reports]")?.dataset.reports ?? "[]");
    const links = new Map();
    annotations.filter(({ text }) => namedHead(text)).forEach((title, panel) => {
      const report = hasHeadPages ? "" : reports[meta?.runs?.[panel] ?? meta?.runs?.[0]];
      if (typeof report !== "string") return;
      links.set(title, report.split("/").map(encodeURIComponent).join("/") + addressOf(namedHead(title.text)));
    });
    return links;
  }

  function linkPoints(chart) {
    let isRepeat = false;
    chart.addEventListener("mousedown", ({ detail }) => {
      isRepeat = detail > 1;
      clearTimeout(leaving);
    }, true);
    chart.on("plotly_click", ({ points: [{ data: trace, x, y, hovertext, text }] }) => {
      const head = trace.name === HEAD_MAP ? [y, x] : namedHead(hovertext ?? text);
      if (head && !isRepeat) leaveFor(addressOf(head) + (trace.meta?.evidence ? `&evidence=${trace.meta.evidence}` : ""));
    });
  }

  const figureOf = (chart) =>
    structuredClone(figures.get(chart)) ?? JSON.parse(chart.closest("figure").querySelector("script").textContent);

  async function plot(chart) {
    const { data, layout } = figureOf(chart);
    delete layout.height; // the style sheet decides
    // Under a finger, a drag has to scroll the page.
    if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
    const links = linksOfTitles(chart, layout);
    for (const title of links.keys()) Object.assign(title, { captureevents: true, hovertext: "Open this head's page" });
    await Plotly.newPlot(chart, data, layout, {
      displaylogo: false,
      doubleClickDelay: DOUBLE_CLICK_MS,
      modeBarButtons: [["zoom2d", "pan2d", "resetScale2d"]],
    });
    chart.on("plotly_clickannotation", ({ index }) => leaveFor(links.get(layout.annotations[index])));
    if (hasHeadPages) linkPoints(chart);
    makeScalable(chart);
    chart.on("plotly_afterplot", () => makeScalable(chart));
    resized.observe(chart);
    chart.dataset.drawn = "";
  }

  // With a view box, a figure shrinks to fit the printed page, where it would be cut off.
  function makeScalable(chart) {
    for (const svg of chart.querySelectorAll(".main-svg")) {
      svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
    }
  }

  function draw(chart) {
    if (!drawings.has(chart)) drawings.set(chart, plot(chart));
    return drawings.get(chart);
  }

  // Plotly's own `responsive` misses a window that is resized while the chart is hidden.
  const resized = new ResizeObserver((entries) => {
    for (const { target: chart, contentRect: box } of entries) {
      chart.parentElement.classList.toggle("cut", box.width > chart.parentElement.clientWidth + 1);
      const drawnWidth = chart.querySelector(".main-svg")?.getAttribute("width");
      if (box.width && Math.abs(box.width - drawnWidth) > 1) Plotly.Plots.resize(chart);
    }
  });

  // Each figure is painted before the next is begun, so that the first does not wait for the rest.
  const painted = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  const nearScreen = new IntersectionObserver(
    async (entries) => {
      for (const { target: chart, isIntersecting } of entries) {
        if (!isIntersecting || !chart.offsetParent) continue;
        draw(chart);
        await painted();
      }
    },
    { rootMargin: "400px" },
  );

  // Replaces what `holder` shows with `figure`, or with nothing. Its files get the `title`.
  function replace(holder, name, figure, title) {
    for (const old of holder.children) {
      resized.unobserve(old);
      drawings.get(old).then(() => Plotly.purge(old));
    }
    holder.replaceChildren();
    if (!figure) return null;
    const chart = holder.appendChild(document.createElement("div"));
    chart.className = "chart";
    Object.assign(chart.dataset, { name, title });
    figures.set(chart, figure);
    return draw(chart);
  }

  function download(name, format, text) {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([text], { type: { csv: "text/csv", svg: "image/svg+xml" }[format] }));
    link.download = `${[document.body.dataset.model, name].filter(Boolean).join("-")}.${format}`;
    link.click();
    URL.revokeObjectURL(link.href);
  }

  const saveRows = (name, rows) => download(name, "csv", Csv.text(rows));
  const saveDrawing = async (name, figure, width, height) => download(name, "svg", await Svg.ofFigure(figure, width, height));

  document.addEventListener("click", ({ target }) => {
    const shown = target.dataset?.save && target.closest("figure").querySelector("[data-name]");
    if (!shown) return;
    const { name, title } = shown.dataset;
    if (shown.matches("table")) return saveRows(name, Csv.ofTable(shown));
    const figure = figureOf(shown);
    if (title) figure.layout.title = { text: title, font: { size: 13 }, x: 1, xref: "paper", y: 0.97, yanchor: "top" };
    if (target.dataset.save === "csv") saveRows(name, Csv.ofFigure(figure));
    else saveDrawing(name, figure, shown.clientWidth, shown.clientHeight);
  });

  const charts = [...document.querySelectorAll(".chart")];
  for (const chart of charts) nearScreen.observe(chart);
  addEventListener("beforeprint", () => charts.filter((chart) => chart.offsetParent).forEach(draw));
  addEventListener("hashchange", () => clearTimeout(leaving));
  // Only a report has pages of heads and prompts to lead to.
  if (!hasHeadPages) document.querySelectorAll(".to-heads").forEach((hint) => hint.remove());
  for (const link of document.querySelectorAll('a[href^="#layer="], a[href^="#prompt="]')) {
    if (!document.querySelector(".view")) link.replaceWith(link.textContent);
  }
  return { replace, saveRows, saveDrawing };
})();
