// Shows the evidence for one head's type. Defines window.openCard(layer, head).
(() => {
  const card = document.getElementById("card");
  const data = JSON.parse(document.getElementById("card-data").textContent);
  const [layerPicker, headPicker] = card.querySelectorAll("select");
  const link = card.querySelector("a");
  const picked = () => [Number(layerPicker.value), Number(headPicker.value)];

  const decimal = (value, digits = 2) => value?.toFixed(digits) ?? "undefined";
  // Control characters would not show at all, so they are written as in JSON.
  const visible = (token) =>
    token.replaceAll(" ", "·").replaceAll("\n", "↵").replace(/[\0-\x1f]/g, (c) => JSON.stringify(c).slice(1, -1));

  // Only ever textContent: tokens and the names of relations can hold markup.
  function fill(table, rows) {
    const body = card.querySelector(`.${table} tbody`);
    body.replaceChildren();
    for (const cells of rows) {
      const row = body.insertRow();
      for (const text of cells) row.insertCell().textContent = text;
    }
  }

  function relationRows(layer, head) {
    const { names, top } = data.relations;
    const best = top[`${layer}.${head}`];
    if (!best || !names.length) return [["not scored"]];
    if (!best.length) return [["none above 0"]];
    return best.map(([at, ...scores]) => [names[at], ...scores.map((score) => decimal(score))]);
  }

  function show(layer, head) {
    const own = (grid) => grid[data.layers.indexOf(layer)][data.heads.indexOf(head)];
    const named = ({ names, values }) => own(values).map((value, at) => [names[at], decimal(value)]);
    [layerPicker.value, headPicker.value] = [layer, head];
    card.querySelector(".verdict").textContent =
      `Type: ${own(data.types) || "not labelled"}` + (data.ours ? ` (classifier: ${own(data.ours)})` : "");
    fill(
      "mappings",
      own(data.mappings).map((tokens, at) => [
        ...tokens.map((token) => visible(data.tokens[token])),
        decimal(own(data.salience)[at], 3),
      ]),
    );
    fill("scores", named(data.scores));
    fill("evidence", named(data.evidence));
    if (data.relations) fill("relations", relationRows(layer, head));
    link.hidden = !window.hasPattern?.(layer, head);
    card.dataset.shown = `${layer}.${head}`;
  }

  window.openCard = (layer, head) => {
    show(layer, head);
    card.scrollIntoView({ block: "nearest" });
  };

  card.addEventListener("change", () => show(...picked()));
  link.addEventListener("click", (event) => {
    event.preventDefault();
    window.openHead(...picked());
  });
  // By then the viewer, further down the page, can say which heads it holds.
  addEventListener("DOMContentLoaded", () => show(...data.first));
})();
