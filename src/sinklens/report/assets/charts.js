// Draws each Plotly figure when it nears the screen, from the JSON that follows its div.
(() => {
  const drawings = new Map();

  async function plot(chart) {
    const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
    await Plotly.newPlot(chart, data, layout, {
      responsive: true,
      displaylogo: false,
      modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
      toImageButtonOptions: { format: "svg", filename: chart.dataset.name },
    });
    chart.on("plotly_click", ({ points: [point] }) => {
      const open = { "layer-by-head": window.openHead, "census-by-head": window.openCard }[point.data.name];
      open?.(Number(point.y), Number(point.x));
    });
    chart.dataset.drawn = "";
  }

  function draw(chart) {
    if (!drawings.has(chart)) drawings.set(chart, plot(chart));
    return drawings.get(chart);
  }

  const nearScreen = new IntersectionObserver(
    (entries) => {
      // A task each, so that the first figure is painted before the next is begun.
      for (const entry of entries) if (entry.isIntersecting) setTimeout(draw, 0, entry.target);
    },
    { rootMargin: "400px" },
  );

  const charts = document.querySelectorAll(".chart");
  for (const chart of charts) {
    nearScreen.observe(chart);
    chart.parentElement.querySelector(".export").addEventListener("click", async () => {
      await draw(chart);
      const { clientWidth: width, clientHeight: height } = chart;
      await Plotly.downloadImage(chart, { format: "svg", filename: chart.dataset.name, width, height });
    });
  }
  // The first figure is ready by the time the findings above it are read.
  if (charts.length) setTimeout(draw, 0, charts[0]);
  addEventListener("beforeprint", () => charts.forEach(draw));
})();
