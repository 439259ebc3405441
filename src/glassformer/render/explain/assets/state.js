// The views, and what the reader has chosen in each.
//
// A view is { name, chapter, draw(own) }. Its name is the key of its tab's label. It may have:
//   isShown()   unset, it is shown unless data[name] is null
//   opensPage() whether it is the one that the page was made for
//   fields      { key: (own) => field }: what the reader can choose. Each sees those before it
//   steps()     the steps that it walks through, in order. See walk.js
//   layerBy(n)  what the keys [ and ] do

const CHAPTERS = [
  "tokens", "forward", "attention", "prediction", "choosing", "backward", "training", "accounts",
];

const allViews = [];
const controls = []; // { name, fields, draw(own) }, drawn above every view

function addView(view) {
  const isShown = () => data[view.name] !== null;
  allViews.push({ isShown, ...view, ...(view.steps && asWalk(view)) });
}

const viewsOf = (chapter) => allViews.filter((view) => view.chapter === chapter && view.isShown());
const shownViews = () => CHAPTERS.flatMap(viewsOf);
const viewNamed = (name) => shownViews().find((view) => view.name === name);
const currentView = () =>
  viewNamed(state.view) ?? shownViews().find((view) => view.opensPage?.()) ?? shownViews()[0];

// A field is { initial, read(text) }. `read` gives undefined for a value that it cannot take, so
// an old address, or a choice that new data has outdated, falls back to the initial one.

const oneOf = (values, initial = values[0]) =>
  ({ initial, read: (text) => values.find((value) => String(value) === text) });

const between = (least, most, initial) =>
  ({ initial, read: (text) => (text && least <= +text && +text <= most ? +text : undefined) });

const anyText = (initial = "") => ({ initial, read: (text) => text });

/** [row, column] */
function cellIn(rows, columns, initial = null) {
  const read = (text) => {
    const cell = text.match(/^(\d+),(\d+)$/)?.slice(1).map(Number);
    return cell && cell[0] < rows && cell[1] < columns ? cell : undefined;
  };
  return { initial, read };
}

const state = {
  view: null,
  own: {}, // the values of its fields
  wishes: {}, // what the reader asked for, by the name of the part
  unmet: [], // what an address asked for in vain
};

/** A part's values, those of them that are not the initial ones, and the keys wished in vain. */
function settle({ name, fields = {} }) {
  const [values, changed, refused] = [{}, {}, []];
  for (const [key, fieldOf] of Object.entries(fields)) {
    const { initial, read } = fieldOf(values);
    const wish = state.wishes[name]?.[key] ?? null;
    const value = wish === null ? initial : read(String(wish));
    if (wish !== null && value === undefined) refused.push(key);
    values[key] = value ?? initial;
    if (String(values[key]) !== String(initial)) changed[key] = values[key];
  }
  return { values, changed, refused };
}

const FIRST_LANGUAGE = document.documentElement.lang;
const DARKNESS = matchMedia("(prefers-color-scheme: dark)");
const preferences = {
  name: "preferences",
  fields: {
    lang: () => oneOf(Object.keys(data.stories), FIRST_LANGUAGE),
    theme: () => oneOf(["light", "dark"], DARKNESS.matches ? "dark" : "light"),
  },
};

/** Sets state.language, state.theme and state.own from the wishes. */
function settleState() {
  const { lang: language, theme } = settle(preferences).values;
  Object.assign(state, { language, theme, view: currentView().name });
  Object.assign(data, data.renamed[language]); // the walkthrough names its ids in each language
  state.own = settle(currentView()).values;
}

/** Chooses in the view on show, or in the part that is named. Null stands for the initial value. */
function change(wishes, name = state.view) {
  state.wishes[name] = { ...state.wishes[name], ...wishes };
  state.unmet = [];
  settleState();
  writeAddress(); // first, so that the entry left behind keeps its title and its scrolling
  draw();
}

function goTo(view, wishes = {}) {
  state.view = view;
  change(wishes);
}
