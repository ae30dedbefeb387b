// Recording and undoing decisions, and the progress that the toolbar shows.
let isPointerInput = false;

/** Record `changes`, a list of [card, answer] pairs, as one undoable action. */
function commitChanges(changes, isBulk = false, fields = {}) {
  hideToast();
  if (changes.length) recordAction(changes, isBulk, fields);
  renderImages(changes.map(([card]) => card.image));
  renderProgress();
}

/** Record a decision on `entry`, and advance the cursor. The editor stays open, since its image may need more edits. */
function submitChanges(entry, changes) {
  if (changes.length && changes.every(([card]) => isClosed(card)))
    return showToast("This image has been removed, so its findings are closed.");
  commitChanges(changes);
  if (editor.card) return getElement("editor").focus();
  const nextIndex = (list.entries.includes(entry) ? list.entries.indexOf(entry) : list.cursor) + 1;
  if (!isPointerInput) return moveCursor(nextIndex);
  // After a click nothing scrolls, since that would put another card's button under the pointer.
  const nextNode = findEntryNode(list.entries[nextIndex]);
  list.cursor = nextNode && getVisibleFraction(nextNode) >= 0.8 ? nextIndex : nextIndex - 1;
  renderCursor();
}

function undoDecision() {
  const action = undoLastAction();
  if (!action) return;
  hideToast();
  const card = getCard(getActionKeys(action)[0]);
  const isOnCard = card && !action.isHabit && !("completes" in action || "reopens" in action);
  if (isOnCard && !editor.card) return filters.group === SAMPLE_GROUP ? renderList() : revealCard(card);
  if (editor.card) openEditor(card ?? editor.card);
  renderList();
}

/** Several proposals for one object can share a resolution, which is one conflict. */
function countConflicts(cards) {
  return new Set(cards.filter((card) => getStatus(card) === "conflict").map((card) => card.resolution.decisions[0].id))
    .size;
}

/** Return by how much the local answer on `card` changes the expected number of fixed errors. As in errors_left.py. */
function estimateFixedChange(card) {
  if (!card.given || !card.localAnswers.length) return 0;
  const given = getGivenState(card);
  const applied = card.findings.filter((finding) => finding.isApplied);
  const modelProbability = Math.max(0, ...applied.map(({ confidence }) => confidence));
  const isEdited = !isSameState({ ...applyFindings(given, applied), ...card.resolution?.answer }, given);
  const before = card.resolution ? +isEdited : modelProbability;
  if (isSameState(getState(card), given)) return -before;
  return (hasHabitAnswer(card) ? (card.findings.find(({ habit }) => habit)?.confidence ?? 1) : 1) - before;
}

function describeErrorsLeft(cards) {
  const undecided = formatCount(findings.filter(isUndecided).length, "undecided finding");
  if (summary.review.errors_left === null) return `Errors left: unknown · ${undecided}`;
  const { errors_left: errorsLeft, errors_left_interval: interval } = summary.review;
  if (interval) {
    const fixedCount = cards.reduce((sum, card) => sum + estimateFixedChange(card), 0);
    const [value, low, high] = [errorsLeft, ...interval].map((count) => Math.max(Math.round(count - fixedCount), 0));
    return `About ${formatCount(value, "error")} left (${formatNumber(low)} to ${formatNumber(high)}) · ${undecided}`;
  }
  const errorCount = Math.round(cards.reduce((sum, card) => sum + getErrorProbability(card), 0));
  return `At least ${formatCount(errorCount, "error")} left · ${undecided}`;
}

function renderDownloadStatus() {
  const pendingCount = countPendingCards();
  const undownloadedCount = countUndownloadedCards();
  const downloadedText = pendingCount ? "Downloaded; not applied yet" : "";
  getElement("download").textContent = `Download decisions (${formatNumber(pendingCount)})`;
  getElement("download-status").textContent = undownloadedCount
    ? `${formatNumber(undownloadedCount)} not downloaded`
    : downloadedText;
  getElement("download-status").className = undownloadedCount ? "warning" : "muted";
}

function renderProgress() {
  const cards = [...cardsByKey.values()];
  const answeredCards = cards.filter((card) => card.localAnswers.length || card.resolution);
  const decidedCards = answeredCards.filter((card) => ["partial", "pending", "done"].includes(getStatus(card)));
  const localCount = decidedCards.filter((card) => card.localAnswers.length).length;
  const conflictCount = countConflicts(answeredCards);
  const parts = [
    `${formatNumber(localCount)} decided here`,
    `${formatNumber(decidedCards.length - localCount)} in dataset/`,
  ];
  if (conflictCount) parts.push(`${formatNumber(conflictCount)} in conflict`);
  getElement("errors-left").textContent = describeErrorsLeft(cards);
  getElement("counts").textContent = parts.join(" · ");
  getElement("undo").disabled = !findUndoableAction();
  getElement("storage-error").hidden = !hasStorageError;
  renderDownloadStatus();
  renderHabitStatuses();
  renderSampleBanner();
}
