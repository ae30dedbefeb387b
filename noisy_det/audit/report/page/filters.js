// Which entries the list shows. `filters` is stored in the browser, so its keys and values must not change.
const FILTER_IDS = ["group", "status", "kind", "class", "proposed", "split", "field", "confidence", "order", "search"];
const STATUS_BY_FILTER = { here: "pending", done: "done", conflict: "conflict" };
const SAMPLE_GROUP = "sample";
const filters = { showsLongTail: false };

const isInShortList = ({ isApplied, confidence }) => isApplied || confidence >= data.shortListConfidence;
const isModelEdit = (finding) => finding.isApplied && isUndecided(finding);

/** A confidence filter replaces the short list's threshold, and a search for decisions covers all findings. */
function isShortListActive() {
  return !filters.showsLongTail && !filters.group && !filters.confidence && !(filters.status in STATUS_BY_FILTER);
}

function readFilters() {
  for (const id of FILTER_IDS) filters[id] = getElement(id).value;
}

function writeFilters(values) {
  for (const id of FILTER_IDS) {
    getElement(id).value = values[id] ?? "";
    if (getElement(id).selectedIndex < 0) getElement(id).value = "";
  }
}

/** A habit's findings match only in its own list of members, and in a search for decisions. */
function matchesKindFilter({ kind, label, habit }) {
  const listedHabit = habitsByKey.get(filters.group);
  if (habit !== listedHabit && (listedHabit || !(filters.status in STATUS_BY_FILTER))) return false;
  const matchesProposedClass =
    !filters.proposed || (label === +filters.proposed && [WRONG_CLASS, MISSING].includes(kind));
  return (!filters.kind || kind === filters.kind) && matchesProposedClass;
}

function matchesFindingFilters(finding) {
  const matchesStatus = { new: () => finding.isNew, applied: isModelEdit, undecided: isUndecided }[filters.status];
  const matchesConfidence = isShortListActive() ? isInShortList(finding) : finding.confidence >= +filters.confidence;
  return matchesConfidence && matchesKindFilter(finding) && (!matchesStatus || matchesStatus(finding));
}

function matchesStatusFilter(entry) {
  if (filters.status === "undecided") return ["undecided", "partial"].includes(entry.getStatus());
  if (filters.status === "here") return entry.cards.some((card) => card.localAnswers.length);
  return !(filters.status in STATUS_BY_FILTER) || entry.getStatus() === STATUS_BY_FILTER[filters.status];
}

const normalizeText = (text) => text.normalize("NFC").toLowerCase().replaceAll("\\", "/");

function matchesSearch(image) {
  image.searchText ??= normalizeText([image.name, image.path, image.shortName].join("\n"));
  return image.searchText.includes(normalizeText(filters.search.trim()));
}

function matchesFilters(entry) {
  if (filters.search && !entry.getImages().some(matchesSearch)) return false;
  if (filters.group === SAMPLE_GROUP) return true;
  if (filters.group && !habitsByKey.get(filters.group).cards.has(entry.card)) return false;
  if (filters.class && entry.card?.given.label !== +filters.class) return false;
  if (filters.split && !entry.getImages().some((image) => image.split === filters.split)) return false;
  if (filters.field && !entry.cards.some((card) => getFieldValue(card) === filters.field)) return false;
  if (!matchesStatusFilter(entry)) return false;
  if (entry.findings.some(matchesFindingFilters)) return true;
  const isHabitMember = entry.card && hasHabitAnswer(entry.card) && entry.getStatus() !== "conflict";
  if (isHabitMember && !filters.group && !filters.status) return false;
  // Conflicts and the reviewers' own edits are listed at any confidence.
  const filtersFindings =
    filters.kind || filters.proposed || filters.confidence || ["new", "applied", "undecided"].includes(filters.status);
  return !filtersFindings && (!entry.findings.length || entry.getStatus() === "conflict");
}
