// Which episode and step the viewer shows. The address holds that, and the controls only mirror it, so
// that links, Back and reloading all show the same thing.
const CONTROLS = ["find", "show", "building", "episode", "step", "member"]; // also their names in the address
const filters = new Map(Object.entries(data.filters));
const searched = data.episodes.map((each) => `${each.id} ${each.words.join(" ")}`.toLowerCase());
let view; // each control's value, as text

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  view = Object.fromEntries(CONTROLS.map((name) => [name, given.get(name) ?? ""]));
  if (!filters.has(view.show)) view.show = "";
}

const address = (values) => "#" + new URLSearchParams(Object.entries(values).filter(([, value]) => value));

// An episode whose id is exactly what was typed comes first.
function matching() {
  const words = view.find.toLowerCase().split(/\s+/);
  const isNamed = (each) => each.id === view.find.trim();
  return data.episodes
    .filter((each, place) => words.every((word) => searched[place].includes(word))
      && (!view.show || filters.get(view.show)[1][place]) && (!view.building || each.scan === view.building))
    .sort((one, other) => isNamed(other) - isNamed(one));
}

function whyNothing() {
  if (view.episode) return `Episode ${view.episode} is not in this page's sample. If it exists, make the report again with --episode ${view.episode}`;
  const hint = view.find.trim() ? " If that is an id, --episode adds the episode to a report." : "";
  return `No episode in this page's sample matches.${hint}`;
}

function draw() {
  const listed = matching();
  const episode = view.episode ? data.episodes.find((each) => each.id === view.episode) : listed[0];
  if (episode && !listed.includes(episode)) listed.unshift(episode); // a link outranks the filters
  const summary = (each) => `${each.id}: ${each.words.slice(0, 5).join(" ")}`.slice(0, 70);
  byId("episode").replaceChildren(...listed.map((each) => new Option(summary(each), each.id)));
  for (const name of ["find", "show", "building", "member"]) byId(name).value = view[name];
  byId("episode").value = episode?.id ?? "";
  byId("shown").hidden = byId("link").hidden = !episode;
  byId("message").hidden = Boolean(episode);
  byId("message").textContent = episode ? "" : whyNothing();
  if (!episode) return;

  const last = episode.steps.length;
  const place = Math.max(1, Math.min(parseInt(view.step) || 1, last));
  const step = episode.steps[place - 1];
  Object.assign(byId("step"), { max: last, value: place });
  // A button that is really disabled would lose the keyboard's focus.
  byId("back").ariaDisabled = place <= 1;
  byId("forward").ariaDisabled = place >= last;
  byId("position").textContent = `Step ${place} of ${last}`;
  byId("link").href = address({ ...view, episode: episode.id, step: place });
  for (const each of document.querySelectorAll(".stepped")) each.hidden = !step; // a recording may have none
  (recorded ? drawFacts : drawEndings)(episode);
  drawInstruction(episode, step?.attention ?? []);
  if (!step) return;
  drawMap(episode, step, episode.members[view.member - 1]?.viewpoints ?? []);
  drawDecision(episode, step);
  drawVotes(episode, step);
}

// Back undoes a change of episode or filter. It skips single steps and letters.
function change(values, isNewEntry) {
  Object.assign(view, values);
  draw();
  const whole = address({ ...view, episode: view.episode || byId("episode").value });
  history[isNewEntry ? "pushState" : "replaceState"](null, "", whole);
}

function followAddress() {
  readAddress();
  draw();
  if (location.hash.includes("=")) byId(view.episode && !byId("shown").hidden ? "shown" : "viewer").scrollIntoView();
}

function stepBy(count) {
  byId("step").stepUp(count);
  change({ step: byId("step").value }, false);
}

const fromTheStart = { episode: "", step: "" };
const buildings = [...new Set(data.episodes.map((each) => each.scan))].sort();
byId("show").append(new Option(`all (${data.episodes.length})`, ""),
  ...[...filters].map(([name, [label, passes]]) => new Option(`${label} (${passes.filter(Boolean).length})`, name)));
byId("building").parentNode.hidden = byId("member").parentNode.hidden = recorded;
if (!recorded) {
  byId("building").append(new Option("any", ""), ...buildings.map((each) => new Option(each, each)));
  byId("member").append(new Option("no member", ""), ...data.names.map((name, place) => new Option(`${place + 1} ${name}`, place + 1)));
}

byId("find").oninput = ({ target }) => change({ find: target.value, ...fromTheStart }, !view.find);
byId("show").onchange = byId("building").onchange = ({ target }) => change({ [target.id]: target.value, ...fromTheStart }, true);
byId("episode").onchange = ({ target }) => change({ episode: target.value, step: "" }, true);
byId("member").onchange = byId("step").oninput = ({ target }) => change({ [target.id]: target.value }, false);
byId("back").onclick = () => stepBy(-1);
byId("forward").onclick = () => stepBy(1);
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => { // going to a section must not drop the episode from the address
    event.preventDefault();
    fill(byId(link.hash.slice(1)), { tabindex: -1 }, []).focus({ preventScroll: true });
    byId(link.hash.slice(1)).scrollIntoView();
  };
}
addEventListener("hashchange", followAddress);
addEventListener("resize", draw);
addEventListener("load", followAddress); // again, now that the charts have their heights
followAddress();
