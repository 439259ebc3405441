// The text becoming tokens, one move at a time, and merges being learned from it.

const named = (name) => element("bdi", {}, name);
const pairOf = ({ left, right }) => `${left} + ${right}`;

function piece(name, below, isNew = false) {
  const style = { class: isNew ? "piece new" : "piece" };
  return element("span", style, named(name), below && element("small", {}, below));
}

const marking = (pieces, place) => pieces.map((name, index) => piece(name, "", index === place));
const pieceRow = (pieces, place = -1) => box("pieces", marking(pieces, place));
const withIds = (word) => word.tokens.map((name, index) => piece(name, String(word.ids[index])));
const labelled = (key, ...content) => box("labelled", muted(say(key)), content);
const score = (value) => withMinus(value.toFixed(2));

/** A long word, as a Chinese clause is, shows only the neighbours of the piece at `place`. */
function piecesAround(pieces, place, isLong) {
  if (!isLong) return pieceRow(pieces, place);
  const [start, end] = [Math.max(0, place - 1), Math.max(place + 2, 3)];
  const near = marking(pieces.slice(start, end), place - start);
  return box("pieces", start > 0 && muted("…"), near, end < pieces.length && muted("…"));
}

/** Each row is its cells. Those from `nReached` on are still to come. */
function moves(keys, rows, nReached = rows.length) {
  const row = (cells, index) => element("tr", { class: index < nReached ? "" : "ahead" },
    cells.map((cell) => element("td", {}, cell)));
  const head = element("tr", {}, keys.map((key) => element("th", {}, say(key))));
  return box("moves", element("table", {}, head, rows.map(row)));
}

/** A slider from 0 to `most`, between buttons for one step. */
function stepper(key, label, value, most, set) {
  const button = (by, text, name) => {
    const onclick = () => set(clamp(value + by, 0, most));
    return element("button", { id: `${key}-${name}`, "aria-label": say(name), onclick }, text);
  };
  const done = say("merges_done", { n: value, whole: most });
  return box("stepper",
    slider(key, say(label), { min: 0, max: most }, value, set, done),
    box("chips", button(-1, "−", "previous"), button(1, "+", "next")));
}

// The model's own tokenizer

const piecesAfter = (word, n) =>
  word.merges.slice(0, n)
    .reduce((pieces, { place, result }) => pieces.toSpliced(place, 2, result), word.start);

/** The tokenizer finishes each word before the next, so these many merges come before a word's. */
const mergesBefore = (index) =>
  total(data.tokenizing.words.slice(0, index).map((word) => word.merges.length));
const nMerges = () => mergesBefore(data.tokenizing.words.length);

/** The word that the last of the first `n` merges was in. */
function wordAt(n) {
  const reaches = (word, index) => word.merges.length && mergesBefore(index + 1) >= n;
  return Math.max(0, data.tokenizing.words.findIndex(reaches));
}

function wordButton(word, index, own) {
  const done = own.merge - mergesBefore(index);
  const fresh = word.merges[done - 1]?.place;
  const pieces = done >= word.merges.length
    ? word.tokens.map((name, place) => piece(name, String(word.ids[place]), place === fresh))
    : piecesAfter(word, Math.max(0, done)).map((name, place) => piece(name, " ", place === fresh));
  const onclick = () => change({ word: index, merge: mergesBefore(index + 1) });
  return element("button",
    { id: `word-${index}`, class: "pieces", "aria-pressed": index === own.word, onclick }, pieces);
}

function movesOf(word, done) {
  if (word.shortcut) return element("p", {}, say(`shortcut_${word.shortcut}`));
  if (word.matches.length) {
    const rows = word.matches.map(({ rest, token, misses }) =>
      [named(rest), pieceRow([token], 0), misses]);
    return moves(["rest", "longest_piece", "misses"], rows);
  }
  if (word.cuts.length) {
    return moves(["cut", "score_sum"], word.cuts.map(({ pieces, scores }, rank) => [
      box("pieces", pieces.map((name, index) => piece(name, score(scores[index]), rank === 0))),
      score(total(scores.map((value) => Number(value.toFixed(2))))),
    ]));
  }
  if (!word.merges.length) return word.start.length === 1 && element("p", {}, say("no_moves"));
  const isLong = word.start.join(" ").length > 40;
  const rows = word.merges.map((merge, index) => [
    count(merge.rank),
    named(pairOf(merge)),
    piecesAround(piecesAfter(word, index + 1), merge.place, isLong),
  ]);
  // A tokenizer that cuts no words merges the whole text at once.
  const first = rows.length > 24 ? clamp(done - 4, 0, rows.length - 8) : 0;
  const shown = rows.length > 24 ? rows.slice(first, first + 8) : rows;
  const start = isLong ? [] : [["", "", pieceRow(word.start)]];
  return moves(["rank", "pair", "pieces"], [...start, ...shown], start.length + done - first);
}

function wordCard(word, done) {
  const characters = word.characters.map(([character, bytes]) => piece(character, bytes));
  return box("card stack",
    element("h3", {}, named(word.text)),
    characters.length > 0 && labelled("characters_and_bytes", box("pieces", characters)),
    movesOf(word, done),
    labelled("tokens_and_ids", box("pieces", withIds(word))));
}

function replay(own) {
  const { words, method, agrees, normalised } = data.tokenizing;
  if (!method || !agrees || !words.length) {
    return box("card", labelled("tokens_and_ids", box("pieces", words.map(withIds))));
  }
  const [most, setMerge] = [nMerges(), (merge) => change({ merge, word: null })];
  return [
    normalised !== null && labelled("normalised", named(normalised)),
    box("card stack",
      muted(say(most ? "merge_hint" : "word_hint")),
      most > 0 && stepper("merge", "merge", own.merge, most, setMerge),
      box("words", words.map((word, index) => wordButton(word, index, own)))),
    wordCard(words[own.word], own.merge - mergesBefore(own.word)),
  ];
}

// Learning merges

function learning(own) {
  const { words, rounds } = data.tokenizing.learning;
  const [last, next] = [rounds[own.round - 1], rounds[own.round]];
  const now = last?.words ?? words;
  const text = now.map((pieces) =>
    box("pieces", pieces.map((name) => piece(name, "", name === last?.result))));
  const pairs = next?.pairs.map((pair, rank) =>
    ({ label: pairOf(pair), value: pair.times, text: `${pair.times}`, part: rank ? "add" : "accent" }));
  const learned = rounds.map(({ pairs: [best], result }, rank) =>
    [String(rank), named(pairOf(best)), best.times, pieceRow([result])]);
  return [
    box("card stack",
      stepper("round", "round_label", own.round, rounds.length, (round) => change({ round })),
      muted(say("text_in_pieces", { n: now.flat().length })),
      box("words", text)),
    box("columns top",
      box("card", element("b", {}, say("learned_merges")),
        moves(["rank", "pair", "times", "token"], learned, own.round)),
      next && figure(say("commonest_pairs"), say("next_merge", next.pairs[0]), bars(pairs))),
  ];
}

addView({
  name: "tokenizing",
  chapter: "tokens",
  fields: {
    merge: () => oneOf(range(nMerges() + 1)),
    word: ({ merge }) => oneOf(range(data.tokenizing.words.length), wordAt(merge)),
    round: () => oneOf(range(data.tokenizing.learning.rounds.length + 1)),
  },
  draw: (own) => box("stack tokenizing",
    heading("tokenizing"),
    prose("tokenizing"),
    replay(own),
    element("h3", {}, say("learning")),
    prose("learning"),
    data.tokenizing.learning.rounds.length > 0 && learning(own)),
});
