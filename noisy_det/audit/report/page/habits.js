// A card for each habit, above the list. It is outside the list, so that no shortcut key answers hundreds of findings.
const HABIT_EXAMPLE_COUNT = 3;
const habits = [...habitsByKey.values()].sort((first, second) => second.cards.size - first.cards.size);

/** List `group`, which is a habit's key or the sample, or return from it to the single findings. */
function toggleGroup(group) {
  showFiltered(filters.group === group ? {} : { group });
}

/** Return the findings that a decision on `habit` answers. A member's own decision stays. */
function getAnswerableFindings(habit, isAccept) {
  return habit.findings.filter((finding) => {
    const { card } = finding;
    if ((isAccept && finding.isBlocked) || isImageComplete(card.image) || isClosed(card)) return false;
    return isUndecided(finding) || (hasHabitAnswer(card) && isMemberCorrected(habit, card) !== isAccept);
  });
}

function isMemberCorrected({ kind }, card) {
  return kind === MISSING ? getState(card).exists : !isSameBox(getState(card).box, card.given.box);
}

function answerHabit(habit, isAccept) {
  const getMemberAnswer = isAccept ? getProposedAnswer : getRejectingAnswer;
  const changes = getAnswerableFindings(habit, isAccept).map((finding) => [finding.card, getMemberAnswer(finding)]);
  commitChanges(changes, true, { isHabit: true });
  showToast(
    `${isAccept ? "Accepted" : "Rejected"} ${formatCount(changes.length, "case")} of “${habit.title}”.`,
    createButton("undo", undoDecision, "Undo"),
  );
}

/** Spread the examples over the members, which are sorted by confidence, so that they are typical and not the best. */
function selectHabitExamples(habit) {
  const cards = habit.findings.length ? habit.findings.map(({ card }) => card) : [...habit.cards];
  const count = Math.min(HABIT_EXAMPLE_COUNT, cards.length);
  return Array.from({ length: count }, (_, index) => cards[Math.floor(((index + 0.5) * cards.length) / count)]);
}

function createHabitExample(habit, card) {
  const before = getGivenState(card);
  const finding = card.findings.find((candidate) => candidate.habit === habit);
  const after = finding ? applyFindings(before, [finding]) : getState(card);
  const viewBox = computeViewBox(card.image, [before.box, after.box], CARD_VIEW);
  const createHalf = (className, title, state) => {
    const overlays = state.exists ? [createBoxOutline(state.box, "subject")] : [];
    const frame = createFrame(card.image, viewBox, overlays, () => openEditor(card));
    return createElement("figure", className, frame, createElement("figcaption", "muted", title));
  };
  const afterTitle = finding ? "Proposed" : "Decided";
  return createElement("div", "figures", createHalf("before", "Given", before), createHalf("after", afterTitle, after));
}

function createHabitCard(habit) {
  const title = createElement("h2", "kind", `${habit.title}, ${formatCount(habit.cards.size, "case")}`);
  const examples = selectHabitExamples(habit).map((card) => createHabitExample(habit, card));
  const actions = [
    setTitle(
      createButton("accept", () => answerHabit(habit, true), "Accept the group"),
      "Correct these annotations",
    ),
    setTitle(
      createButton("reject", () => answerHabit(habit, false), "Reject the group"),
      "This is the policy",
    ),
    createButton("show-members push-right", () => toggleGroup(habit.key), "Show the cases"),
  ];
  return createElement(
    "article",
    "habit",
    createElement("div", "row", setKindColor(title, habit.kind), createElement("span", "status")),
    createElement("div", "habit-examples", ...examples),
    createElement("div", "row actions", ...actions),
  );
}

function describeHabitStatus(habit) {
  const undecided = new Set(habit.findings.filter(isUndecided).map(({ card }) => card));
  if (undecided.size === habit.cards.size) return "undecided";
  const getMemberStatus = (card) => {
    if (undecided.has(card)) return "undecided";
    return isMemberCorrected(habit, card) ? "accepted" : "rejected";
  };
  const cardsByStatus = Map.groupBy(habit.cards, getMemberStatus);
  return ["accepted", "rejected", "undecided"]
    .filter((status) => cardsByStatus.has(status))
    .map((status) => `${formatNumber(cardsByStatus.get(status).length)} ${status}`)
    .join(" · ");
}

function renderHabits() {
  getElement("habits").append(...habits.map((habit) => (habit.node = createHabitCard(habit))));
}

function renderHabitStatuses() {
  getElement("habits").hidden = !habits.length || filters.group === SAMPLE_GROUP;
  for (const habit of habits) {
    const { node, key } = habit;
    node.hidden = !!filters.group && filters.group !== key;
    node.querySelector(".status").textContent = describeHabitStatus(habit);
    node.querySelector(".accept").disabled = !getAnswerableFindings(habit, true).length;
    node.querySelector(".reject").disabled = !getAnswerableFindings(habit, false).length;
    node.querySelector(".show-members").ariaPressed = filters.group === key;
  }
}
