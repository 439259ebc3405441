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

/** Takes the address as the reader's wishes, and returns those that this page cannot meet. */
function readAddress(parts) {
  // Unlike decodeURIComponent, this takes a stray % as it is.
  const query = new URLSearchParams(`=${location.hash.slice(1).replace("?", "&")}`);
  const { "": place, ...fields } = Object.fromEntries(query);
  const isStep = stepsByName.has(place) && !viewNamed(place);
  state.view = isStep ? "forward" : place;
  for (const { name } of parts()) state.wishes[name] = isStep ? { ...fields, step: place } : fields;
  const refused = parts().flatMap((part) => settle(part).refused);
  return [
    ...(place && !isStep && !viewNamed(place) ? [place] : []),
    ...refused.map((key) => `${key}=${fields[key]}`),
  ];
}

/** Back and Forward do not undo a choice of language. */
function followAddress(isFromHistory) {
  const parts = () => addressedParts().filter((part) => part !== preferences || !isFromHistory);
  state.unmet = readAddress(parts);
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
for (const end of ["pointercancel", "keyup", "blur"]) addEventListener(end, endGesture);
// Firefox moves a slider once more after the pointer is up.
addEventListener("pointerup", () => setTimeout(endGesture));
