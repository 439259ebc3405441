// The trace, and how its numbers and words are written.
"use strict";

// A live page takes new data as it runs, so nothing else may hold on to a part of it.
let data, stepsByName, hasSource, mainStack;

function takeData(newData) {
  data = newData;
  data.steps.forEach((step, index) => (step.index = index));
  stepsByName = new Map(data.steps.map((step) => [step.name, step]));
  hasSource = data.stacks.length > 1;
  mainStack = data.stacks.at(-1); // the one that the head follows
}

const story = () => data.stories[state.language];
const told = (step) => ({ title: story().steps[step.name][0], text: story().steps[step.name][1] });
const say = (key, facts = {}) => story().labels[key].replace(/\{(\w+)\}/g, (_, name) => facts[name]);
const range = (length) => Array.from({ length }, (_, index) => index);
const neighbour = (values, value, by) => values[values.indexOf(value) + by] ?? value;
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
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

/** The value of each 16-bit float, by its bits. */
const HALVES = new Float32Array(2 ** 16).map((_, bits) => {
  const [sign, exponent, fraction] = [bits >> 15 ? -1 : 1, (bits >> 10) & 31, (bits & 1023) / 1024];
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return (sign * (exponent ? 1 + fraction : 2 * fraction) * 2 ** exponent) / 2 ** 15;
});

/** From the lower triangles of a tensor's tables to the whole of them. */
function fillTriangles(lower, shape) {
  const [rows, columns] = shape.slice(-2);
  const values = new Float32Array(shape.reduce((product, size) => product * size));
  for (let row = 0, start = 0; start < lower.length; row++) {
    const end = start + Math.min(columns, (row % rows) + 1);
    values.set(lower.subarray(start, end), row * columns);
    start = end;
  }
  return values;
}

/** A tensor is decoded when it is first drawn, so a large page still opens at once. */
function valuesOf(tensor) {
  if (!tensor.values) {
    const text = atob(tensor.base64);
    const { buffer } = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
    const values = tensor.scale === null
      ? new Float32Array(buffer)
      : new Float32Array(new Uint16Array(buffer)).map((bits) => HALVES[bits] * tensor.scale);
    tensor.values = tensor.isTriangle ? fillTriangles(values, tensor.shape) : values;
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
    axes: matrix.axes?.toReversed(),
    at: (row, column) => matrix.at(column, row),
  };
}

const hasHeads = (step) => Boolean(step.value.caption); // or a table for each of a token's experts

/** Which of a step's heads serves this query head. Keys and values may have fewer. */
const ownHead = (step, head) => Math.floor(head / (step.groupSize ?? 1));

/** The heads that the reader can choose among at a step, how many are drawn, and the chosen one. */
function headsAt(step) {
  const whole = step.value.whole[0] * step.groupSize;
  const shown = step.topic === "replace" ? whole : Math.min(whole, data.shownHeads);
  return { whole, shown, chosen: Math.min(state.own.head, shown - 1) };
}

const axisName = (axis) => axis.split("·").map((letter) => say(`axis_${letter}`)).join(" × ");

/** Whether these labels are the tokens of the text, in order. */
const isText = (labels) => [data.tokens.S, data.tokens.T, data.tokens.cross].includes(labels);

/** A step's value for one query head, with its axes named, and tokens along those that have them. */
function stepMatrix(step, head) {
  const matrix = matrixOf(step.value, ownHead(step, head));
  const [down, across] = [-2, -1].map((index) => step.value.axes.at(index));
  const [rowLabels, columnLabels] = [data.tokens[down], data.tokens[across]];
  if (down === "T" && across === "S") {
    const axes = [say("cross_queries"), say("cross_keys")];
    return { ...matrix, rowLabels: data.tokens.cross, columnLabels, axes };
  }
  const axes = isText(rowLabels) && isText(columnLabels)
    ? [say("queries"), say("keys")]
    : [down, across].map((axis) => axis && axisName(axis));
  return { ...matrix, rowLabels, columnLabels, axes };
}

// Numbers

const COUNTING = new Intl.NumberFormat("en-US");
const withMinus = (text) => text.replace(/(^|[\s(])-/g, "$1−").replace("Infinity", "∞");
const count = (number) => COUNTING.format(number);
const dimensions = (sizes) => sizes.map(count).join(" × ");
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
  const digits = tiny ? 3 : size >= 99.5 ? 0 : size >= 9.95 ? 1 : 2;
  const text = value.toFixed(digits).replace(/^-(?=[0.]+$)/, "");
  return withMinus(tiny ? text.replace("0.", ".") : text);
}

const guessLine = (id, probability) => `${data.names[id]}  ${percent(probability)}`;
