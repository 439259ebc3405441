// From a heat map's values to their colours.

/** Unsigned values are bent upward, which keeps small ones visible. */
const strength = (map, value, limit) =>
  (map.scale ? Math.max(0, value / limit) ** 0.7 : Math.abs(value) / limit);
const hue = (map, value) => (map.scale ? look.share : value < 0 ? look.negative : look.positive);

const finiteRow = (map, row) =>
  range(map.columns).map((column) => map.at(row, column)).filter(Number.isFinite);

/** A few huge values would wash out the rest, so a large signed map saturates at its top 1%. */
function colourLimit(map, rows = range(map.rows)) {
  if (map.scale === "share") return 1;
  const sizes = new Float64Array(rows.flatMap((row) => finiteRow(map, row))).map(Math.abs).sort();
  const rank = map.scale || sizes.length < 400 ? sizes.length - 1 : Math.floor(0.99 * sizes.length);
  return Math.max(map.leastLimit ?? 0, sizes[rank] || sizes.at(-1) || 0) || 1;
}

/** For each row, { limit, amountOf(value) }. An amount of 1 is the full colour. */
function rowScales(map) {
  const upTo = (limit) => ({ limit, amountOf: (value) => strength(map, value, limit) });
  const contest = (values) => {
    const [least, most] = [Math.min(...values), Math.max(...values)];
    const amountOf = (value) => ((value - least) / (most - least) || 0) ** 2;
    return { limit: Math.max(-least, most), amountOf };
  };
  if (map.scale === "contest") return range(map.rows).map((row) => contest(finiteRow(map, row)));
  if (map.byRow) return range(map.rows).map((row) => upTo(colourLimit(map, [row])));
  return Array(map.rows).fill(upTo(colourLimit(map)));
}

function legendFor(map, [{ limit, amountOf }]) {
  const shares = range(9).map((index) => index / 8);
  if (map.scale === "contest") {
    const colours = shares.map((share) => blend(look.share, share ** 2));
    return { low: say("row_least"), high: say("row_most"), colours };
  }
  const values = shares.map((share) => limit * (map.scale ? share : 2 * share - 1));
  const [low, high] = [values[0], limit].map((value) => withMinus(String(+value.toPrecision(2))));
  return { low, high, colours: values.map((value) => blend(hue(map, value), amountOf(value))) };
}

/** The map with one pixel for each cell. A cell that is not finite is clear. */
function pixelsOf(map, scales = rowScales(map)) {
  const image = new ImageData(map.columns, map.rows);
  scales.forEach(({ amountOf }, row) => {
    for (let column = 0; column < map.columns; column++) {
      const [value, start] = [map.at(row, column), 4 * (row * map.columns + column)];
      if (!Number.isFinite(value)) continue;
      image.data.set(mix(hue(map, value), amountOf(value)), start);
      image.data[start + 3] = 255;
    }
  });
  const canvas = element("canvas", { width: map.columns, height: map.rows, "aria-hidden": true });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
