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
