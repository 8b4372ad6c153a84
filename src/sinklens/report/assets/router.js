// Shows the view that the address names. The address is the only state, so Back and reload work.
(() => {
  const scrolled = new Map();
  const title = document.title;
  const menu = document.querySelector("nav details");
  let shown = null;

  function targetOf(query) {
    const name = query.has("layer") ? "head" : query.has("prompt") ? "prompt" : [...query.keys()][0];
    const target = document.getElementById(name);
    return target?.closest(".view") ? target : document.getElementById("overview");
  }

  function route(change) {
    const { hash } = location;
    const query = new URLSearchParams(hash.slice(1));
    const target = targetOf(query);
    const view = target.closest(".view");
    if (change) scrolled.set(new URL(change.oldURL).hash, scrollY);
    for (const each of document.querySelectorAll(".view")) each.hidden = each !== view;
    view.dispatchEvent(new CustomEvent("open", { detail: query }));

    const heading = target.querySelector(":scope > :is(h2, h3), .heading h2");
    document.title = heading ? `${heading.textContent} · ${title}` : title;
    menu.open = false;
    for (const link of document.querySelectorAll("nav a")) {
      link.ariaCurrent = link.hash === `#${view.dataset.under ?? view.id}` ? "page" : null;
    }
    // Within a view, as from one head to the next, the reader keeps their place.
    if (shown && (view !== shown || target !== view || view.querySelector(".topic"))) {
      target.tabIndex = -1;
      target.focus({ preventScroll: true });
      scrollTo(0, history.state?.visited ? (scrolled.get(hash) ?? 0) : 0);
    }
    const figure = target.querySelector(`[data-name="${CSS.escape(query.get("figure"))}"]`);
    const place = figure ?? target;
    if (place !== view && !(history.state?.visited && scrolled.has(hash))) place.scrollIntoView();
    history.replaceState({ visited: true }, "");
    shown = view;
  }

  addEventListener("click", ({ target }) => {
    if (!menu.querySelector("summary").contains(target)) menu.open = false;
  });
  addEventListener("keydown", ({ key }) => {
    if (key !== "Escape" || !menu.open) return;
    menu.open = false;
    menu.querySelector("summary").focus();
  });

  history.scrollRestoration = "manual";
  addEventListener("hashchange", route);
  route();
})();
