// Moves through the steps that step_through.py wrote.

const { layers, steps, arrays, batch, notes, mode } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
let current = 0, example = 0;

// Each layer's step in each direction, or -1. A chain has none, and nor has a backward that never ran.
const turns = layers.map((_, layer) => {
  const turn = (direction) => steps.findIndex((step) => step.layer === layer && step.direction === direction);
  return { forward: turn("forward"), backward: turn("backward") };
});

function go(step) {
  current = Math.max(0, Math.min(steps.length - 1, step));
  show();
  document.querySelector("main").scrollTop = 0;
}

// A click on a layer keeps the direction, and a second click turns round. A chain leads to its first layer.
function goToLayer(clicked) {
  const layer = turns.findIndex((turn, at) => at >= clicked && turn.forward >= 0);
  const { forward, backward } = turns[layer];
  const [same, other] = steps[current].direction === "forward" ? [forward, backward] : [backward, forward];
  go(same < 0 || (same === current && other >= 0) ? other : same);
}

function layerButton({ path, name, depth, detail }, at) {
  const arrow = (direction, sign) => element("span", `arrow ${direction}`, turns[at][direction] < 0 ? "" : sign);
  const text = element("span", "layer", element("span", "path", path), " ", element("b", "", name));
  text.append(element("span", "detail", detail));
  text.style.setProperty("--depth", depth);
  const button = element("button", "", arrow("forward", "↓"), text, arrow("backward", "↑"));
  button.onclick = () => goToLayer(at);
  return button;
}

function exampleButton(at) {
  const button = element("button", "", String(at));
  button.onclick = () => {
    example = at;
    show();
  };
  return button;
}

function group({ role, heading, arrays: named }) {
  const cards = named.map(([name, at]) => card(name, arrays[at], example));
  return element("section", role, element("h2", "", heading), element("div", "cards", ...cards));
}

// scrollIntoView would scroll the notebook around the view as well.
function reveal(button) {
  const list = byId("layers"), outer = list.getBoundingClientRect(), inner = button.getBoundingClientRect();
  const beyond = (start, end) => Math.min(0, inner[start] - outer[start]) + Math.max(0, inner[end] - outer[end]);
  list.scrollBy(beyond("left", "right"), beyond("top", "bottom"));
}

function show() {
  const step = steps[current];
  document.body.className = step.direction;
  byId("count").textContent = `Step ${current + 1} of ${steps.length}`;
  byId("direction").textContent = step.direction === "forward" ? "↓ Forward" : "↑ Backward";
  byId("title").textContent = step.title;
  byId("sentence").textContent = step.sentence;
  byId("formula").textContent = step.formula;
  byId("formula").hidden = !step.formula;
  byId("groups").replaceChildren(...step.groups.map(group));
  byId("tip").hidden = true;
  for (const id of ["first", "previous"]) byId(id).setAttribute("aria-disabled", current === 0);
  for (const id of ["next", "last"]) byId(id).setAttribute("aria-disabled", current === steps.length - 1);
  exampleButtons.forEach((button, at) => button.setAttribute("aria-pressed", at === example));
  layerButtons.forEach((button, at) => {
    button.setAttribute("aria-current", at === step.layer);
    for (const direction of ["forward", "backward"]) {
      button.querySelector(`.${direction}`).classList.toggle("done", turns[at][direction] <= current);
    }
  });
  reveal(layerButtons[step.layer]);
}

const layerButtons = layers.map(layerButton);
const exampleButtons = upTo(arrays.find((array) => array.isBatch)?.counts[0] ?? 0).map(exampleButton);
byId("mode").textContent = mode;
byId("layers").append(...layerButtons);
byId("notes").append(...notes.map((note) => element("p", "", note)));
if (exampleButtons.length > 1) {
  const rest = exampleButtons.length < batch ? [element("span", "", `of ${batch}`)] : [];
  byId("examples").append(element("span", "", "Example"), ...exampleButtons, ...rest);
}

const moves = {
  first: () => go(0),
  previous: () => go(current - 1),
  next: () => go(current + 1),
  last: () => go(steps.length - 1),
};
for (const [id, move] of Object.entries(moves)) byId(id).onclick = move;

const keys = { Home: moves.first, ArrowLeft: moves.previous, ArrowRight: moves.next, End: moves.last };
document.addEventListener("keydown", (event) => {
  if (!Object.hasOwn(keys, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  keys[event.key]();
});

show();
