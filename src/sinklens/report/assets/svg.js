// A figure as an SVG file with no bitmap in it.
const Svg = (() => {
  const NAMESPACE = "http://www.w3.org/2000/svg";

  async function pixelsOf(image) {
    const bitmap = Object.assign(new Image(), { src: image.href.baseVal });
    await bitmap.decode();
    const canvas = new OffscreenCanvas(bitmap.width, bitmap.height).getContext("2d");
    canvas.drawImage(bitmap, 0, 0);
    return canvas.getImageData(0, 0, bitmap.width, bitmap.height);
  }

  // Plotly paints a map as a bitmap, which editors and PDF viewers blur. Each cell becomes a
  // rectangle with the colour at its centre, so that the file has the colours of the screen.
  async function replaceBitmap(image, { z, xgap = 0, ygap = 0 }) {
    const rows = Csv.list(z);
    const [nRows, nColumns] = [rows.length, Csv.list(rows[0]).length];
    const [left, top, width, height] = ["x", "y", "width", "height"].map((name) => Number(image.getAttribute(name)));
    const pixels = await pixelsOf(image);
    const cells = image.ownerDocument.createElementNS(NAMESPACE, "g");
    cells.setAttribute("class", "cells");
    cells.setAttribute("shape-rendering", "crispEdges"); // or seams show between the cells
    for (let row = 0; row < nRows; row++) {
      for (let column = 0; column < nColumns; column++) {
        const across = Math.floor(((column + 0.5) / nColumns) * pixels.width);
        const down = Math.floor(((row + 0.5) / nRows) * pixels.height);
        const start = 4 * (down * pixels.width + across);
        const [red, green, blue, opacity] = pixels.data.subarray(start, start + 4);
        if (!opacity) continue; // a cell with no value
        const box = {
          x: left + (column * width) / nColumns + xgap / 2,
          y: top + (row * height) / nRows + ygap / 2,
          width: width / nColumns - xgap,
          height: height / nRows - ygap,
        };
        const cell = cells.appendChild(image.ownerDocument.createElementNS(NAMESPACE, "rect"));
        for (const [name, length] of Object.entries(box)) cell.setAttribute(name, +length.toFixed(2));
        cell.setAttribute("fill", `rgb(${red},${green},${blue})`);
      }
    }
    image.replaceWith(cells);
  }

  async function ofFigure({ data, layout }, width, height) {
    // With gaps, the centre of a small cell could be one.
    const gapless = data.map((trace) => (trace.type === "heatmap" ? { ...trace, xgap: 0, ygap: 0 } : trace));
    const markup = await Plotly.toImage({ data: gapless, layout }, { format: "svg", width, height, imageDataOnly: true });
    const drawing = new DOMParser().parseFromString(markup, "image/svg+xml");
    for (const map of data.filter(({ type }) => type === "heatmap")) {
      const image = drawing.querySelector(`.subplot.${map.xaxis ?? "x"}${map.yaxis ?? "y"} .hm image`);
      if (image) await replaceBitmap(image, map);
    }
    return new XMLSerializer().serializeToString(drawing);
  }

  return { ofFigure };
})();
