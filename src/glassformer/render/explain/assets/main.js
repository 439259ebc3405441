// Draws the page, and starts it.

let drawnPlace = null;

function draw() {
  settleState();
  const root = document.documentElement;
  const focused = document.activeElement?.id;
  const scrolled = [...document.querySelectorAll(".plot")].map((plot) => plot.scrollLeft);
  root.lang = state.language === "zh" ? "zh-Hans" : state.language;
  root.dataset.theme = state.theme;
  document.title = `${data.model} · ${say("title")}`;
  readLook();
  showTip(null, null);

  // The page keeps its height while the figures are blank, or it would scroll.
  document.body.style.minHeight = `${document.body.offsetHeight}px`;
  const regions = {
    header: header(),
    intro: intro(),
    controls: controls.map((part) => part.draw(settle(part).values)),
    view: currentView().draw(state.own),
    footer: footer(),
  };
  for (const [id, content] of Object.entries(regions)) replaceContent(document.getElementById(id), content);
  unpainted.splice(0).forEach((paint) => paint());
  document.body.style.minHeight = "";

  document.querySelectorAll(".plot").forEach((plot, index) => (plot.scrollLeft = scrolled[index] ?? 0));
  for (const chosen of document.querySelectorAll(".strip > [aria-pressed=true]")) {
    chosen.parentNode.scrollLeft = chosen.offsetLeft - chosen.parentNode.offsetLeft - 4 * look.rem;
  }
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  const top = document.getElementById("view").offsetTop;
  if (currentPlace() !== drawnPlace && scrollY > top) scrollTo(0, top);
  drawnPlace = currentPlace();
}

/** Takes another trace, and keeps the reader's place and choices where they still exist. */
function show(newData) {
  takeData(newData);
  draw();
  writeAddress(false);
}

function onKey(event) {
  const { key, target } = event;
  const isTyped = target.matches("input:not([type=range]), textarea, select");
  const isTaken = event.defaultPrevented || (target.type === "range" && key.startsWith("Arrow"));
  if (event.ctrlKey || event.metaKey || event.altKey || isTyped || isTaken) return;
  const languages = Object.keys(data.stories);
  const actions = {
    ArrowLeft: () => goToStop(currentStop() - 1),
    ArrowRight: () => goToStop(currentStop() + 1),
    "[": () => currentView().layerBy?.(-1),
    "]": () => currentView().layerBy?.(1),
    l: () => prefer({ lang: languages[(languages.indexOf(state.language) + 1) % languages.length] }),
  };
  const view = shownViews()[Number(key) - 1];
  const action = view ? () => goTo(view.name) : actions[key === "L" ? "l" : key];
  if (!action) return;
  event.preventDefault();
  action();
}

let drawnWidth = innerWidth; // a phone's height changes as it scrolls, which needs no drawing
addEventListener("resize", () => {
  if (innerWidth !== drawnWidth) draw();
  drawnWidth = innerWidth;
});
addEventListener("keydown", onKey);
addEventListener("scroll", () => showTip(null, null));
takeData(JSON.parse(document.getElementById("data").textContent));
followAddress(false);
