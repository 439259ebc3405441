// Draws the page, and starts it.

const drawn = { place: null, width: null, look: null };

/** Only on a change, since the browser then works out every style again. */
function applyLook() {
  const wanted = [state.language, state.theme, innerWidth].join();
  if (wanted === drawn.look) return;
  document.documentElement.lang = state.language === "zh" ? "zh-Hans" : state.language;
  document.documentElement.dataset.theme = state.theme;
  readLook();
  drawn.look = wanted;
}

function drawRegions() {
  const region = (id) => document.getElementById(id);
  replaceIfChanged(region("header"), header());
  replaceIfChanged(region("intro"), intro());
  replaceContent(region("controls"), controls.map((part) => part.draw(settle(part).values)));
  replaceContent(region("view"), currentView().draw(state.own));
  replaceContent(region("footer"), footer());
  paintFigures();
  for (const task of pending.splice(0)) task();
}

function draw() {
  settleState();
  const [focused, hasMoved] = [document.activeElement.id, currentPlace() !== drawn.place];
  rememberScrolling(drawn.place);
  // The page keeps its height while the figures are blank, or it would scroll.
  document.body.style.minHeight = `${document.body.offsetHeight}px`;
  applyLook();
  showTip(null, null);
  const place = whereabouts().join(" · ");
  document.title = `${data.model} · ${place}`;
  if (hasMoved && drawn.place) announce(place);
  drawRegions();
  document.body.style.minHeight = "";

  const top = document.getElementById("view").offsetTop;
  if (hasMoved && scrollY > top) scrollTo(0, top);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  Object.assign(drawn, { place: currentPlace(), width: innerWidth });
}

/** Takes another trace, and keeps the reader's place and choices where they still exist. */
function show(newData) {
  takeData(newData);
  state.unmet = [];
  draw();
  writeAddress(false);
}

// A phone's height changes as it scrolls, which needs no drawing.
addEventListener("resize", () => innerWidth !== drawn.width && draw());
addEventListener("scroll", showCursorTip, true);
takeData(JSON.parse(document.getElementById("data").textContent));
followAddress(false);
