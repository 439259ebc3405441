// One number for each layer and head, and the attention of the head that is chosen.

const N_RANKED = 10;
const mapNamed = (name) => data.maps.maps.find((map) => map.name === name);

/** Each head that has a number, with the largest first, whatever its sign. */
const ranking = (table) => table
  .flatMap((row, layer) => row.map((value, head) => ({ layer, head, value, label: `${layer}.${head}` })))
  .filter(({ value }) => value !== null)
  .sort((a, b) => Math.abs(b.value) - Math.abs(a.value));

function mapsView(own) {
  const map = mapNamed(own.map);
  const [table, topic] = [map.values[own.kind], `${own.kind}_weights`];
  const ranked = ranking(table);
  const chosen = ranked.find(({ label }) => label === own.head);
  const signed = (value) => (map.isSigned && value > 0 ? "+" : "") + withMinus(value.toPrecision(3));
  const grid = headGrid(map.title[state.language], "", {
    topic,
    layers: range(table.length),
    heads: table[0].length,
    at: (layer, head) => table[layer][head] ?? NaN,
    scale: map.isSigned ? undefined : "share",
    height: Math.max(12, 1.9 * table.length),
    chosen,
    choose: ({ layer, head }) => change({ head: `${layer}.${head}` }),
  }, hint(say("map_hint")));
  const largest = ranked.slice(0, N_RANKED).map(({ label, value }) => ({
    label,
    value: Math.abs(value),
    text: signed(value),
    part: label === own.head ? "attention" : "accent",
    pick: () => change({ head: label }),
  }));
  const weights = attentionSteps(topic).some(({ layer }) => layer === chosen.layer) && attentionMap({ topic, ...chosen });
  const place = `${say("layer_n", { n: chosen.layer })} · ${say("head_n", { n: chosen.head })}`;
  const kinds = Object.keys(map.values).map((kind) => [kind, say(`${kind}_weights`)]);
  return box("stack",
    heading("maps"),
    box("row",
      data.maps.maps.length > 1 && chips("map", "", data.maps.maps.map(({ name, title }) => [name, title[state.language]]), own.map, (name) => change({ map: name, head: null })),
      hasSource && chips("kind", "", kinds, own.kind, (kind) => change({ kind, head: null }))),
    element("p", { class: "prose" }, map.description[state.language]),
    box("columns top", grid, figure(say("largest_heads"), "", bars(largest))),
    weights && box("columns top",
      figure(say("attention_view"), place, heatmap({ ...weights, cell: [0.6, 5.5], height: 21 })),
      figure(say("lines"), place, links(weights))),
    data.maps.gaps.map((gap) => muted(gap[state.language])),
    !data.maps.wereAsked && muted(say("more_maps")));
}

addView({
  name: "maps",
  chapter: "attention",
  opensPage: () => data.maps.wereAsked,
  fields: {
    map: () => oneOf(data.maps.maps.map(({ name }) => name)),
    kind: ({ map }) => oneOf(Object.keys(mapNamed(map).values)),
    head: ({ map, kind }) => oneOf(ranking(mapNamed(map).values[kind]).map(({ label }) => label)),
  },
  draw: mapsView,
});
