// The paginated list of entries, and the cursor that keys act on.
const PAGE_SIZE = 48;
const VIEW_KEY = `${STORAGE_PREFIX}place`;
const imageGroups = createImageGroups();
const list = { entries: [], cursor: 0, longTailCount: 0 };

const getPageStart = () => list.cursor - (list.cursor % PAGE_SIZE);
const getCurrentEntry = () => list.entries[list.cursor];
const getEntryNodes = () => [...getElement("cards").children];
const findEntryNode = (entry) => getEntryNodes().find((node) => node.entry === entry);

function collectEntries() {
  if (filters.group === SAMPLE_GROUP) return sampleEntries;
  const cards = [...cardsByKey.values()].filter(
    (card) => card.given && (card.findings.length || card.resolution || card.localAnswers.length),
  );
  return [...cards.map(getAnnotationEntry), ...imageGroups];
}

function sortEntries(entries) {
  const getConfidence = (entry) => (entry.findings.find(matchesFindingFilters) ?? entry.findings[0])?.confidence ?? 0;
  const keyed = entries.map((entry) => [filters.order ? getConfidence(entry) : entry.getPriority(), entry]);
  return keyed.sort(([first], [second]) => second - first).map(([, entry]) => entry);
}

function filterEntries(entries, showsLongTail) {
  filters.showsLongTail = showsLongTail;
  return entries.filter(matchesFilters);
}

/**
 * Rebuild the list, with the cursor at the entry `cursorKey` or the next one that is listed.
 * Only this function removes entries, so that a decision never moves another card under the pointer.
 */
function applyFilters(cursorKey) {
  readFilters();
  const { showsLongTail } = filters;
  const sorted = sortEntries(collectEntries());
  list.longTailCount = filterEntries(sorted, true).length - filterEntries(sorted, false).length;
  list.entries = filterEntries(sorted, showsLongTail);
  const start = sorted.findIndex(({ key }) => key === cursorKey);
  const isResumable = start >= 0 && sorted[start].getStatus() !== "done";
  list.cursor = isResumable ? Math.max(list.entries.indexOf(sorted.slice(start).find(matchesFilters)), 0) : 0;
  hideToast();
  renderList();
}

function showFiltered(values) {
  writeFilters(values);
  applyFilters();
  moveCursor(0);
}

function toggleLongTail() {
  filters.showsLongTail = !filters.showsLongTail;
  applyFilters(getCurrentEntry()?.key);
}

/** Move the cursor to an entry that shows `card`, and list it even if the filters exclude it. */
function revealCard(card) {
  const showsCard = (entry) => entry.cards.includes(card);
  if (!list.entries.some(showsCard)) applyFilters();
  if (!list.entries.some(showsCard)) list.entries.unshift(imageGroups.find(showsCard) ?? getAnnotationEntry(card));
  list.cursor = list.entries.findIndex(showsCard);
  renderList();
  moveCursor(list.cursor);
}

function renderList() {
  getElement("cards").replaceChildren(
    ...list.entries.slice(getPageStart(), getPageStart() + PAGE_SIZE).map((entry) => entry.render()),
  );
  const threshold = formatConfidence(data.shortListConfidence);
  const tailButton = getElement("long-tail");
  tailButton.hidden = !list.longTailCount;
  tailButton.textContent = filters.showsLongTail
    ? "Show the short list"
    : `Show ${formatNumber(list.longTailCount)} more, under ${threshold}`;
  getElement("empty").hidden = list.entries.length > 0;
  getElement("empty").textContent = list.longTailCount
    ? `No finding here has a confidence of ${threshold} or more.`
    : "No findings to show.";
  renderCursor();
  renderProgress();
}

/** Render again whatever shows one of `images`. */
function renderImages(images) {
  const changed = new Set(images);
  for (const node of getEntryNodes().filter(({ entry }) => entry.getImages().some((image) => changed.has(image)))) {
    const replacement = node.entry.render();
    const scrollTop = node.querySelector(".members")?.scrollTop;
    node.replaceWith(replacement);
    if (scrollTop) replacement.querySelector(".members").scrollTop = scrollTop;
  }
  renderCursor();
  renderEditor();
}

function renderCursor() {
  const nodes = getEntryNodes();
  const start = getPageStart();
  for (const node of nodes) node.classList.toggle("current", node.entry === getCurrentEntry());
  const range = `${formatNumber(start + 1)}–${formatNumber(start + nodes.length)} of ${formatNumber(list.entries.length)}`;
  getElement("position").textContent = nodes.length ? range : "No findings";
  getElement("previous").disabled = start === 0;
  getElement("next").disabled = start + PAGE_SIZE >= list.entries.length;
  writeStorage(VIEW_KEY, { filters, key: getCurrentEntry()?.key });
}

function moveCursor(index) {
  const previousStart = getPageStart();
  list.cursor = clamp(index, 0, list.entries.length - 1);
  if (previousStart !== getPageStart()) renderList();
  renderCursor();
  if (editor.card && getCurrentEntry()) openEditor(getCurrentEntry().cards[0]);
  else if (document.activeElement.closest(".card, nav button")) document.activeElement.blur();
  findEntryNode(getCurrentEntry())?.scrollIntoView({ block: "nearest" });
}

/** Return the fraction of `node` that is in the viewport, below the toolbar. */
function getVisibleFraction(node) {
  const viewTop = Math.max(document.querySelector("nav").getBoundingClientRect().bottom, 0);
  const { top, bottom, height } = node.getBoundingClientRect();
  return (
    (Math.min(bottom, innerHeight) - Math.max(top, viewTop)) / Math.max(Math.min(height, innerHeight - viewTop), 1)
  );
}

/**
 * Move the cursor to a visible entry if its own has been scrolled away. Return whether the cursor's entry is visible.
 */
function syncCursorWithViewport() {
  const fractions = getEntryNodes().map(getVisibleFraction);
  const maxFraction = Math.max(...fractions, 0);
  if (maxFraction > 0 && fractions[list.cursor - getPageStart()] < Math.min(maxFraction, 0.8)) {
    list.cursor = getPageStart() + fractions.findIndex((fraction) => fraction >= Math.min(maxFraction, 0.9));
    renderCursor();
  }
  return maxFraction > 0.4;
}
