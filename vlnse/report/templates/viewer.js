// Which episode and step the viewer shows. The address holds that, and the controls only mirror it, so
// that links, Back and reloading all show the same thing.
const CONTROLS = ["find", "show", "building", "episode", "step", "member"]; // also their names in the address
const filters = new Map(Object.entries(data.filters));
const searched = data.episodes.map((each) => `${each.id} ${each.words.join(" ")}`.toLowerCase());
let view; // each control's value, as text
let typing = ""; // "adding" or "deleting", if the last change was a letter of a search that is still being typed

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  view = Object.fromEntries(CONTROLS.map((name) => [name, given.get(name) ?? ""]));
  if (!filters.has(view.show)) view.show = "";
}

const address = (values) => "#" + new URLSearchParams(Object.entries(values).filter(([, value]) => value));

const passes = (episode) =>
  (!view.show || filters.get(view.show)[1][data.episodes.indexOf(episode)]) && (!view.building || episode.scan === view.building);
const isNamed = (episode) => episode.id === view.find.trim();

// Whatever the filters say. An episode whose id is exactly what was typed comes first.
function found() {
  const words = view.find.toLowerCase().split(/\s+/);
  return data.episodes
    .filter((_, place) => words.every((word) => searched[place].includes(word)))
    .sort((one, other) => isNamed(other) - isNamed(one));
}

// What the list and the shown episode do not tell by themselves. `hidden` counts the matches that it lacks.
function remarks(episode, hidden) {
  if (view.episode && !episode) {
    return [`Episode ${view.episode} is not in this page's sample. If it exists, make the report again with --episode ${view.episode}`];
  }
  if (episode && !passes(episode)) return ["This episode does not pass the filters."];
  if (view.find.trim() && hidden) {
    const link = html("a", { href: address({ find: view.find, member: view.member }) }, "Search without them");
    return [`The filters hide ${hidden} matching episode${hidden > 1 ? "s" : ""}. `, link];
  }
  const hint = view.find.trim() ? " If that is an id, --episode adds the episode to a report." : "";
  return episode ? [] : [`No episode in this page's sample matches.${hint}`];
}

function draw() {
  const matches = found();
  const listed = matches.filter((each) => passes(each) || isNamed(each));
  const episode = view.episode ? data.episodes.find((each) => each.id === view.episode) : listed[0];
  if (episode && !listed.includes(episode)) listed.unshift(episode); // a link outranks the filters
  const summary = (each) => `${each.id}: ${each.words.slice(0, 5).join(" ")}`.slice(0, 70);
  byId("episode").replaceChildren(...listed.map((each) => new Option(summary(each), each.id)));
  for (const name of ["find", "show", "building", "member"]) byId(name).value = view[name];
  byId("episode").value = episode?.id ?? "";
  byId("shown").hidden = byId("link").hidden = !episode;
  byId("message").replaceChildren(...remarks(episode, matches.filter((each) => !listed.includes(each)).length));
  byId("message").hidden = !byId("message").hasChildNodes();
  if (!episode) return;

  const last = episode.steps.length;
  const place = Math.max(1, Math.min(parseInt(view.step) || 1, last));
  const step = episode.steps[place - 1];
  Object.assign(byId("step"), { max: last, value: place });
  // A button that is really disabled would lose the keyboard's focus.
  byId("back").ariaDisabled = place <= 1;
  byId("forward").ariaDisabled = place >= last;
  byId("position").textContent = `Step ${place} of ${last}`;
  const link = (step) => address({ ...view, episode: episode.id, step });
  byId("link").href = link(place);
  drawSummary(episode, link);
  for (const each of document.querySelectorAll(".stepped")) each.hidden = !step; // a recording may have none
  (recorded ? drawFacts : drawEndings)(episode);
  drawInstruction(episode, step?.attention ?? []);
  if (!step) return;
  drawMap(episode, step, episode.members[view.member - 1]?.viewpoints ?? []);
  drawDecision(episode, step);
  drawVotes(episode, step);
}

// Back undoes a search, or a change of episode or filter. It skips single steps and letters.
function change(values, isNewEntry) {
  typing = "";
  Object.assign(view, values);
  draw();
  const whole = address({ ...view, episode: view.episode || byId("episode").value });
  history[isNewEntry ? "pushState" : "replaceState"](null, "", whole);
}

// Whether the longer text is the shorter one with something typed in at one place.
function isWithin(shorter, longer) {
  let same = 0;
  while (same < shorter.length && shorter[same] === longer[same]) same++;
  return shorter.length <= longer.length && longer.endsWith(shorter.slice(same));
}

// A search keeps its entry in the history while it grows. Taking anything away from it begins the next one.
function search(text) {
  const [isAdding, isDeleting] = [isWithin(view.find, text), isWithin(text, view.find)];
  change({ find: text, ...fromTheStart }, !typing || !(isAdding || (isDeleting && typing === "deleting")));
  typing = isAdding ? "adding" : "deleting";
}

const addressed = () => byId(view.episode && !byId("shown").hidden ? "shown" : "viewer");

function followAddress() {
  typing = "";
  readAddress();
  draw();
  if (location.hash.includes("=")) addressed().scrollIntoView();
}

// A browser would ignore a link to the address that it is at, and leave the keyboard's focus behind.
function followLink(event) {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  const section = byId(link.hash.slice(1)); // going to one must not drop the episode from the address
  if (!section) {
    if (link.hash !== location.hash) history.pushState(null, "", link.hash);
    followAddress();
  }
  const target = fill(section ?? addressed(), { tabindex: -1 }, []);
  target.focus({ preventScroll: true });
  target.scrollIntoView();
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

byId("find").oninput = ({ target }) => search(target.value);
byId("find").onchange = () => (typing = ""); // Enter, or leaving the field
byId("show").onchange = byId("building").onchange = ({ target }) => change({ [target.id]: target.value, ...fromTheStart }, true);
byId("episode").onchange = ({ target }) => change({ episode: target.value, step: "" }, true);
byId("member").onchange = byId("step").oninput = ({ target }) => change({ [target.id]: target.value }, false);
byId("back").onclick = () => stepBy(-1);
byId("forward").onclick = () => stepBy(1);
addEventListener("click", followLink);
addEventListener("hashchange", followAddress);
addEventListener("resize", draw);
addEventListener("load", followAddress); // again, now that the charts have their heights
followAddress();
