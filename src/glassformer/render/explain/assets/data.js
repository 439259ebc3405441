// The trace, and how its numbers and words are written.
"use strict";

// A live page takes new data as it runs, so nothing else may hold on to a part of it.
let data, stepsByName, hasSource, mainStack;

function takeData(newData) {
  data = newData;
  stepsByName = new Map(data.steps.map((step, index) => [step.name, Object.assign(step, { index })]));
  hasSource = data.stacks.length > 1;
  mainStack = data.stacks.at(-1); // the one that the head follows
}

const story = () => data.stories[state.language];
const told = (step) => ({ title: story().steps[step.name][0], text: story().steps[step.name][1] });
const say = (key, facts = {}) => story().labels[key].replace(/\{(\w+)\}/g, (_, name) => facts[name]);
const range = (length) => Array.from({ length }, (_, index) => index);
const neighbour = (values, value, by) => values[values.indexOf(value) + by] ?? value;
const total = (numbers) => numbers.reduce((sum, number) => sum + number, 0);

/** "Decoder · layer 1" or "Encoder · Embedding". */
function placeName(stack, place) {
  const name = typeof place === "number" ? say("layer_n", { n: place }) : say(place);
  return hasSource && stack !== "output" ? `${say(stack)} · ${name}` : name;
}

/** The places along the residual stream, from the last layer down to the embedding. */
const streamLabels = (length) =>
  [say("embedding"), ...range(length - 1).map((n) => say("layer_n", { n }))].reverse();

// Tensors

function halfToFloat(bits) {
  const sign = bits >> 15 ? -1 : 1;
  const exponent = (bits >> 10) & 31;
  const fraction = (bits & 1023) / 1024;
  if (exponent === 31) return sign * Infinity;
  return sign * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
}

/** A tensor is decoded when it is first drawn, so a large page still opens at once. */
function valuesOf(tensor) {
  if (!tensor.values) {
    const bytes = Uint8Array.from(atob(tensor.base64), (character) => character.charCodeAt(0));
    const count = tensor.shape.reduce((product, size) => product * size, 1);
    tensor.values = bytes.length === 4 * count
      ? new Float32Array(bytes.buffer)
      : Float32Array.from(new Uint16Array(bytes.buffer), (bits) => halfToFloat(bits) * tensor.scale);
  }
  return tensor.values;
}

/** The last two axes as { rows, columns, at }. A vector is one row. */
function matrixOf(tensor, head = 0) {
  const values = valuesOf(tensor);
  const columns = tensor.shape.at(-1);
  const rows = tensor.shape.at(-2) ?? 1;
  const start = tensor.shape.length === 3 ? head * rows * columns : 0;
  return { rows, columns, at: (row, column) => values[start + row * columns + column] };
}

function transposed(matrix) {
  return {
    rows: matrix.columns,
    columns: matrix.rows,
    rowLabels: matrix.columnLabels,
    columnLabels: matrix.rowLabels,
    at: (row, column) => matrix.at(column, row),
  };
}

const hasHeads = (step) => Boolean(step.value.caption); // or a table for each of a token's experts

/** Which of a step's heads serves this query head. Keys and values may have fewer. */
const ownHead = (step, head) => Math.floor(head / (step.groupSize ?? 1));

/** The heads that the reader can choose among at a step, how many are drawn, and the chosen one. */
function headsAt(step) {
  const whole = step.value.whole[0] * step.groupSize;
  const shown = Math.min(whole, data.shownHeads);
  return { whole, shown, chosen: Math.min(state.own.head, shown - 1) };
}

/** A step's value for one query head, with tokens along the axes that have them. */
function stepMatrix(step, head) {
  const matrix = matrixOf(step.value, ownHead(step, head));
  const [rowLabels, columnLabels] = [-2, -1].map((index) => data.tokens[step.value.axes.at(index)]);
  return { ...matrix, rowLabels, columnLabels };
}

// Numbers

const withMinus = (text) => text.replace(/(^|[\s(])-/g, "$1−").replace("Infinity", "∞");
const count = (number) => number.toLocaleString("en-US");
const precise = (value) => withMinus(value === 0 ? "0" : value.toPrecision(data.digits));

function percent(share) {
  const digits = share >= 0.095 ? 0 : share >= 0.00095 ? 1 : 3;
  return `${(100 * share).toFixed(digits)}%`;
}

/** Short enough for a cell, on a map whose values reach about `limit`. */
function brief(value, limit) {
  const size = Math.abs(value);
  if (size === 0) return "0";
  const tiny = limit < 0.1 && size < 1;
  const text = value.toFixed(tiny ? 3 : size >= 99.5 ? 0 : size >= 9.95 ? 1 : 2).replace(/^-(?=[0.]+$)/, "");
  return withMinus(tiny ? text.replace("0.", ".") : text);
}

const guessLine = (id, probability) => `${data.names[id]}  ${percent(probability)}`;
