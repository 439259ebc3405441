// Draws the page, and starts it.

let drawnPlace = null;
let drawnWidth = null;

function draw() {
  settleState();
  const [root, focused] = [document.documentElement, document.activeElement.id];
  rememberScrolling(drawnPlace);
  const [height, hasMoved] = [document.body.offsetHeight, currentPlace() !== drawnPlace];
  fill(root, { lang: state.language === "zh" ? "zh-Hans" : state.language, "data-theme": state.theme }, []);
  document.title = [data.model, ...whereabouts()].join(" · ");
  readLook();
  showTip(null, null);

  // The page keeps its height while the figures are blank, or it would scroll.
  document.body.style.minHeight = `${height}px`;
  const regions = {
    header: header(),
    intro: intro(),
    controls: controls.map((part) => part.draw(settle(part).values)),
    view: currentView().draw(state.own),
    footer: footer(),
  };
  for (const [id, content] of Object.entries(regions)) {
    replaceContent(document.getElementById(id), content);
  }
  paintFigures();
  for (const task of pending.splice(0)) task();
  document.body.style.minHeight = "";

  for (const chosen of document.querySelectorAll(".strip > [aria-pressed=true]")) {
    const strip = chosen.parentNode;
    strip.scrollLeft = chosen.offsetLeft - strip.offsetLeft - 4 * look.rem;
  }
  const top = document.getElementById("view").offsetTop;
  if (hasMoved && scrollY > top) scrollTo(0, top);
  if (hasMoved && drawnPlace) announce(whereabouts().join(" · "));
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  [drawnPlace, drawnWidth] = [currentPlace(), innerWidth];
}

/** Takes another trace, and keeps the reader's place and choices where they still exist. */
function show(newData) {
  takeData(newData);
  state.unmet = [];
  draw();
  writeAddress(false);
}

// A phone's height changes as it scrolls, which needs no drawing.
addEventListener("resize", () => innerWidth !== drawnWidth && draw());
addEventListener("scroll", showCursorTip, true);
takeData(JSON.parse(document.getElementById("data").textContent));
followAddress(false);
