// The address holds the whole view, as in #decoder.blocks.1.cross.q?head=2&cell=1,4&lang=zh, and
// the browser's history holds the places that the reader has been to.

// A notebook's frame has no address, and the history belongs to the notebook.
const HAS_ADDRESS = location.protocol !== "about:";

let isMidGesture = false; // a drag, or a key held down, is written once, when it ends

const addressedParts = () => [currentView(), ...controls, preferences];

/** What a new entry of the history takes: another view, or another step of a walk. */
const currentPlace = () => `${state.view} ${state.own.step}`;

function currentAddress() {
  const fields = Object.assign({}, ...addressedParts().map((part) => settle(part).changed));
  const isStep = state.view === "forward" && !viewNamed(state.own.step);
  if (isStep) delete fields.step;
  const query = String(new URLSearchParams(fields)).replaceAll("%2C", ",");
  return `#${encodeURIComponent(isStep ? state.own.step : state.view)}${query && `?${query}`}`;
}

function writeAddress(isNew = history.state !== currentPlace()) {
  if (!HAS_ADDRESS || isMidGesture) return;
  if (isNew) history.pushState(currentPlace(), "", currentAddress());
  else history.replaceState(currentPlace(), "", currentAddress());
}

/** `keepsPreferences` is for Back and Forward, which should not undo a choice of language. */
function readAddress(keepsPreferences) {
  const [{ place }, fields] = location.hash.slice(1).split(/\?(.*)/).concat("")
    .map((text, index) => Object.fromEntries(new URLSearchParams(index ? text : `place=${text}`)));
  const isStep = stepsByName.has(place) && !viewNamed(place);
  state.view = isStep ? "forward" : place;
  for (const part of addressedParts()) {
    if (part === preferences && keepsPreferences) continue;
    state.wishes[part.name] = isStep ? { ...fields, step: place } : fields;
  }
}

function followAddress(keepsPreferences) {
  readAddress(keepsPreferences);
  draw();
  writeAddress(false);
}

function endGesture() {
  if (!isMidGesture) return;
  isMidGesture = false;
  writeAddress();
}

addEventListener("popstate", (event) => followAddress(event.state !== null));
addEventListener("pointerdown", (event) => (isMidGesture = event.target.type === "range"), true);
addEventListener("keydown", (event) => (isMidGesture = event.repeat), true);
for (const name of ["pointerup", "pointercancel", "keyup", "blur"]) addEventListener(name, endGesture);
