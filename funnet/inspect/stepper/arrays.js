// Draws one array, as arrays.py stored it: as numbers if it is small, and otherwise as heat maps.
"use strict";

const NEGATIVE = [37, 118, 235], POSITIVE = [240, 110, 10], NOT_FINITE = [217, 70, 239], PADDING = [128, 128, 128];
const MOST_NUMBERS = 100, LONGEST_TABLE = 12, LONGEST_VECTOR = 24; // Past these, an array is drawn as heat maps.

// Strings among the children become text, never markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const upTo = (count) => Array.from({ length: count }, (_, at) => at);
const product = (sizes) => sizes.reduce((a, b) => a * b, 1);

function written(value, digits) {
  if (value === null) return "padding";
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "-∞";
  if (Number.isInteger(value) && Math.abs(value) < 1e10) return String(value);
  const rounded = Number(value.toPrecision(digits));
  const isPlain = Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e6;
  return isPlain ? String(rounded) : rounded.toExponential();
}

// Zero is transparent, so that the colours suit a light page and a dark one.
// The power lifts small values, which a few large ones would otherwise wash out.
function colour(value, scale, strength) {
  if (value === null) return `rgba(${PADDING}, 0.3)`;
  if (!Number.isFinite(value)) return `rgba(${NOT_FINITE}, ${strength})`;
  const share = scale ? Math.abs(value) / scale : 0;
  return `rgba(${value < 0 ? NEGATIVE : POSITIVE}, ${strength * share ** 0.7})`;
}

// A function from an index among the stored entries to its value, which is null in padding.
function reader(array) {
  const bytes = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const values = new (array.isNarrow ? Float32Array : Float64Array)(bytes(array.values).buffer);
  const mask = array.mask === null ? null : bytes(array.mask);
  return (index) => {
    const at = index.reduce((before, i, axis) => before * array.counts[axis] + i, 0);
    return mask && !mask[Math.floor(at / (values.length / mask.length))] ? null : values[at];
  };
}

// Lays an array out as maps, each a list of rows of indices. A `note` explains the layout.
function layout(array, example) {
  const { counts, isBatch } = array;
  const grid = (rows, columns, index) => upTo(rows).map((row) => upTo(columns).map((column) => index(row, column)));
  if (counts.length === 0) return { maps: [{ rows: [[[]]] }] };
  if (isBatch && counts.length <= 2 && (counts[1] ?? 1) <= LONGEST_TABLE) {
    const rows = grid(counts[0], counts[1] ?? 1, (row, column) => [row, column].slice(0, counts.length));
    return { maps: [{ rows }], rowsAreExamples: true };
  }
  const lead = isBatch ? [example] : [];
  const [height, width, ...others] = counts.slice(lead.length);
  if (width === undefined) {
    const wrapped = height <= LONGEST_VECTOR ? 8 : Math.max(16, Math.ceil(Math.sqrt(height)));
    const across = height <= LONGEST_TABLE ? height : wrapped;
    const rows = grid(Math.ceil(height / across), across, (row, column) => [...lead, row * across + column]);
    const note = rows.length > 1 ? `Wrapped into rows of ${across}.` : "";
    return { maps: [{ rows: rows.map((row) => row.filter((index) => index.at(-1) < height)) }], note };
  }
  let tails = [[]];
  for (const count of others) tails = tails.flatMap((tail) => upTo(count).map((at) => [...tail, at]));
  const maps = tails.map((tail) => ({
    rows: grid(height, width, (row, column) => [...lead, row, column, ...tail]),
    label: tails.length > 1 ? tail.join(", ") : "",
  }));
  const last = others.length === 1 ? "channel (the last axis)" : `index of the last ${others.length} axes`;
  return { maps, note: tails.length > 1 ? `One map for each ${last}.` : "" };
}

function showTip(event, text) {
  const tip = document.getElementById("tip");
  tip.hidden = text === null;
  if (text === null) return;
  tip.textContent = text;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 4))}px`;
  tip.style.top = `${Math.max(0, event.clientY - tip.offsetHeight - 8)}px`;
}

// A finger cannot hover, so a tap shows the value too.
function onHover(target, text) {
  target.onpointermove = target.onpointerdown = (event) => showTip(event, text(event));
  target.onpointerleave = (event) => event.pointerType === "touch" || showTip(event, null);
}

// `chosen` is the row of the chosen example, or null if the rows are not examples.
function table(rows, { read, scale, describe }, chosen) {
  const cell = (index) => {
    const made = element("td", "", read(index) === null ? "·" : written(read(index), 3));
    made.style.background = colour(read(index), scale, 0.6);
    onHover(made, () => describe(index));
    return made;
  };
  const line = (row, at) => {
    const heading = chosen === null ? [] : [element("th", "", String(at))];
    return element("tr", at === chosen ? "chosen" : "", ...heading, ...row.map(cell));
  };
  return element("table", "", ...rows.map(line));
}

function heatMap(rows, { read, scale, describe }, room) {
  const canvas = element("canvas", "");
  [canvas.height, canvas.width] = [rows.length, rows[0].length];
  const zoom = Math.max(1, Math.min(20, Math.round(room / Math.max(canvas.height, canvas.width))));
  canvas.style.cssText = `box-sizing: content-box; width: ${(canvas.width * zoom) / 15}em`;
  const context = canvas.getContext("2d");
  rows.forEach((row, y) => row.forEach((index, x) => {
    context.fillStyle = colour(read(index), scale, 1);
    context.fillRect(x, y, 1, 1);
  }));
  onHover(canvas, (event) => {
    const row = rows[Math.floor((event.offsetY / canvas.clientHeight) * canvas.height)];
    const index = row?.[Math.floor((event.offsetX / canvas.clientWidth) * canvas.width)];
    return index ? describe(index) : null;
  });
  return canvas;
}

// The range of the whole array, and what was cut from it.
function facts({ range, nans, infinities, shape, counts, strides, isBatch }) {
  const found = [];
  if (range && product(shape) > 1) {
    const [low, high] = range.map((value) => written(value, 3));
    found.push(range[0] === range[1] && !nans && !infinities ? `All are ${low}.` : `Range: ${low} to ${high}.`);
  }
  if (nans) found.push(`NaN in ${nans} of ${product(shape)}.`);
  if (infinities) found.push(`Infinite in ${infinities} of ${product(shape)}.`);
  const cuts = shape.flatMap((size, axis) => {
    if (counts[axis] === size) return [];
    if (isBatch && axis === 0) return [`the first ${counts[0]} examples`];
    return [`${strides[axis] > 1 ? `1 in ${strides[axis]}` : `the first ${counts[axis]}`} along axis ${axis}`];
  });
  if (cuts.length) found.push(`Cut to ${cuts.join(" and ")}.`);
  return found;
}

function legend(scale) {
  const bar = element("span", "scale");
  bar.style.background = `linear-gradient(to right, ${upTo(9).map((at) => colour(at - 4, 4, 1))})`;
  return element("div", "facts", written(-scale, 2), bar, written(scale, 2));
}

function card(name, array, example) {
  const shape = `(${array.shape.join(", ")}${array.shape.length === 1 ? "," : ""})`;
  const caption = element("figcaption", "", element("b", "", name), element("span", "", `${shape} ${array.dtype}`));
  const figure = element("figure", "", caption);
  if (product(array.shape) === 0) {
    figure.append(element("div", "facts", "This array is empty."));
    return figure;
  }
  const { maps, rowsAreExamples, note } = layout(array, example);
  if (array.isBatch && !rowsAreExamples) caption.append(element("span", "", `, example ${example}`));

  const read = reader(array);
  const values = maps.flatMap((map) => map.rows.flat().map(read));
  const scale = values.filter(Number.isFinite).reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const describe = (index) => {
    const place = index.length ? `[${index.map((at, axis) => at * array.strides[axis]).join(", ")}]` : "";
    return `${name}${place} = ${written(read(index), 7)}`;
  };
  const { rows } = maps[0], source = { read, scale, describe };
  const isSmall = values.length <= MOST_NUMBERS && Math.max(rows.length, rows[0].length) <= LONGEST_TABLE;
  const room = maps.length > 2 ? 56 : maps.length > 1 ? 120 : 200; // Pixels a side.
  const drawn = maps.map(({ rows, label }) => {
    const body = isSmall ? table(rows, source, rowsAreExamples ? example : null) : heatMap(rows, source, room);
    return element("div", "map", element("small", "", label ?? ""), body);
  });
  figure.append(element("div", maps.length > 1 && !isSmall ? "maps several" : "maps", ...drawn));
  if (!isSmall && scale) figure.append(legend(scale));
  figure.append(element("div", "facts", [...facts(array), note ?? ""].join(" ")));
  return figure;
}
