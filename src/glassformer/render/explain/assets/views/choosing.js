// Temperature, top-k, top-p and min-p on the model's real logits.

const UNTOUCHED = { temperature: 1, top_k: 0, top_p: 1, min_p: 0 };

/**
 * The rule of decode/sample.py, in 32 bits as it is there. The logits come sorted, so what a
 * setting keeps is always the first `nKept`. The likeliest token weighs 1.
 */
function weigh(logits, { temperature, top_k: k, top_p: p, min_p: least }) {
  if (temperature < 1e-5) return { weights: logits.map((_, rank) => +(rank === 0)), nKept: 1 };
  const factor = Math.fround(1 / temperature);
  const weights = logits.map((logit) =>
    Math.exp(Math.fround(Math.fround(logit - logits[0]) * factor)));
  const top = weights.subarray(0, k || weights.length);
  let last = top.length - 1;
  if (p < 1) {
    const wanted = Math.fround(Math.fround(p) * Math.fround(total(top)));
    let sum = 0;
    const enough = top.findIndex((weight) => (sum = Math.fround(sum + weight)) >= wanted);
    if (enough >= 0) last = enough;
  }
  const floor = Math.max(weights[last], Math.fround(least));
  return { weights, nKept: weights.findLastIndex((weight) => weight >= floor && weight > 0) + 1 };
}

/** The chances of the named tokens and of all the others, and what the setting keeps. */
function outcome(setting) {
  const { logits, names } = data.choosing;
  const { weights, nKept } = weigh(valuesOf(logits), setting);
  const kept = total(weights.subarray(0, nKept));
  const chances = names.map((_, rank) => (rank < nKept ? weights[rank] / kept : 0));
  const others = total(weights.subarray(names.length, nKept)) / kept;
  return { chances, others, nKept, share: kept / total(weights) };
}

function inPercent(share) {
  if (share < 0.001) return share ? "< 0.1%" : "0";
  return `${(100 * share).toFixed(1)}%`;
}

function chanceBars({ chances, others }, part) {
  const { logits, names } = data.choosing;
  const bar = (label, value, colour) => ({ label, value, text: inPercent(value), part: colour });
  const nOthers = logits.shape[0] - names.length;
  const rest = nOthers ? [bar(say("all_others", { n: count(nOthers) }), others, "add")] : [];
  return bars([...names.map((name, rank) => bar(name, chances[rank], part)), ...rest]);
}

function dials(own) {
  const dial = (key, max, step) => {
    const isOff = key !== "temperature" && own[key] === UNTOUCHED[key];
    const text = isOff ? say("off") : String(own[key]);
    const limits = { min: 0, max: Math.max(max, own[key]), step };
    return slider(key, say(key), limits, own[key], (value) => change({ [key]: value }), text);
  };
  const presets = Object.entries({ as_it_is: UNTOUCHED, usual_setting: data.choosing.usual })
    .filter(([, setting]) => setting);
  const chosen = presets.find(([, setting]) =>
    Object.keys(setting).every((key) => setting[key] === own[key]));
  const choose = (key) => change(Object.fromEntries(presets)[key]);
  return box("card stack",
    box("dials",
      dial("temperature", 3, 0.05),
      dial("top_k", Math.min(100, data.choosing.logits.shape[0]), 1),
      dial("top_p", 1, 0.01),
      dial("min_p", 1, 0.01)),
    chips("setting", "", presets.map(([key]) => [key, say(key)]), chosen?.[0], choose));
}

function choosingView(own) {
  const now = outcome(own);
  const after = say("after", { token: data.tokens.T[data.choosing.place] });
  const turned = Object.keys(UNTOUCHED).filter((key) => own[key] !== UNTOUCHED[key])
    .map((key) => `${say(key)} ${own[key]}`);
  return box("stack choosing",
    heading("choosing"),
    prose("choosing"),
    dials(own),
    box("columns top",
      figure(say("chances"), [after, ...turned].join(" · "), chanceBars(now)),
      figure(say("chances_before"), after, chanceBars(outcome(UNTOUCHED), "head"))),
    headlines(
      [count(now.nKept), say("n_kept")],
      [inPercent(now.share), say("mass_kept")],
      [inPercent(now.chances[0]), say("best_chance")]));
}

addView({
  name: "choosing",
  chapter: "choosing",
  fields: {
    temperature: () => between(0, 1000, 1),
    top_k: () => ({ initial: 0, read: (text) => (/^\d{1,9}$/.test(text) ? +text : undefined) }),
    top_p: () => between(0, 1, 1),
    min_p: () => between(0, 1, 0),
  },
  draw: choosingView,
});
