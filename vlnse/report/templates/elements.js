// What the viewer's scripts share. Users' text reaches the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
// A recorded episode brings its own map and members, and has no true path.
const recorded = !data.maps;
for (const episode of data.episodes) {
  Object.assign(episode, recorded ? { path: [], near_goal: [], members: [] } : { map: data.maps[episode.scan], names: data.names, vote: data.vote });
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("map").namespaceURI, tag), attributes, children);
const number = (place) => html("span", { class: "number" }, place + 1);
const letter = (place) => (place < 26 ? String.fromCharCode(65 + place) : String(place + 1));
const spaced = (elements) => elements.flatMap((each, place) => (place ? [" ", each] : [each]));

// A step's row among its scores. STOP's is the last.
const chosen = (step) => (step.stop_reason ? step.options.length : step.options.indexOf(step.path.at(-1)));

// Where the ensemble's walk parts from the true path, if it does: the step (from 1), the last viewpoint that
// they share, and the true path's next one. That is undefined if the walk goes on past the goal.
function departure({ path, steps, ensemble: { viewpoints: walked } }) {
  let shared = 0;
  while (shared < path.length && walked[shared] === path[shared]) shared++;
  if (recorded || (shared === path.length && shared === walked.length)) return null;
  const how = shared === walked.length ? "stops short on the true path"
    : shared === path.length ? "walks away from the goal" : "leaves the true path";
  return { step: steps.findLastIndex((each) => each.at < shared) + 1, viewpoint: path[shared - 1], next: path[shared], how };
}
