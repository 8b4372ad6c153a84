// Sorts the table of prompts, and shows the prompt that the address names, #prompt=7.
(() => {
  const view = document.getElementById("prompt");
  view.addEventListener("open", ({ detail: query }) => {
    const label = query.get("prompt");
    const page = view.querySelector(`template[data-prompt="${CSS.escape(label)}"]`);
    view.querySelector("h2").textContent = `Prompt ${label}`;
    view.querySelector(".shown").replaceChildren(page?.content.cloneNode(true) ?? "");
    view.querySelector("[role=status]").hidden = Boolean(page);
  });

  document.getElementById("prompts").addEventListener("click", ({ target }) => {
    const header = target.closest("th");
    if (!header) return;
    const table = header.closest("table");
    const sign = header.ariaSort === "descending" ? 1 : -1;
    for (const other of header.parentElement.cells) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const compare = (...rows) => {
      const [a, b] = rows.map((row) => row.cells[header.cellIndex]);
      if (!("value" in a.dataset)) return sign * a.textContent.localeCompare(b.textContent);
      const [x, y] = [a, b].map((cell) => parseFloat(cell.dataset.value));
      // What was not measured comes last either way.
      return Number.isNaN(x) - Number.isNaN(y) || sign * (x - y) || 0;
    };
    table.tBodies[0].append(...[...table.tBodies[0].rows].sort(compare));
  });
})();
