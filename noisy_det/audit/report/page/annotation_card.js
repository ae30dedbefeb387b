// The entry for one annotation or missing object, with all of its findings.
const CLASS_KEY_COUNT = 5;
const CARD_VIEW = { minScale: 1.6, maxScale: 4, imageFraction: 0.06 };
const FIELD_NAMES = { exists: "whether to keep it", label: "the class", box: "the box" };

class AnnotationEntry extends Entry {
  constructor(card) {
    super();
    Object.assign(this, { card, key: card.key, image: card.image, cards: [card], findings: card.findings });
  }

  getPriority() {
    return this.card.errorProbability;
  }

  getIdentifier() {
    const { image, row } = this.card;
    return isDetection && row >= 0 ? `#${image.ids?.[row] ?? row + 1}` : "";
  }

  createBody() {
    const { card } = this;
    const proposals = card.findings.map(createProposalLine);
    const lockNote = canEditField(card, "exists") ? [] : [createElement("p", "answer muted", LOCKED_MESSAGE)];
    return [
      createFigures(this),
      ...createLabellingFigures(this, getCardViewBox(card)),
      ...proposals,
      ...createDecisionLines(card),
      ...lockNote,
      createClassPicker(this),
      createActionBar(this),
    ];
  }

  accept() {
    const { card } = this;
    const status = getStatus(card);
    if (getInputError(card)) return showToast(getInputError(card));
    if (status === "conflict") return this.edit({});
    const isUnchanged = !hasInput(card) && isSameState(getDraft(card), getState(card));
    if (
      isUnchanged &&
      card.findings.length &&
      isSameState(getState(card), getGivenState(card)) &&
      status !== "partial"
    ) {
      return showToast("No proposal is checked. Check one to accept it, or press R to keep the annotation as given.");
    }
    const isAlreadyAccepted = isUnchanged && ["pending", "done"].includes(status);
    submitChanges(this, isAlreadyAccepted ? [] : [[card, getDraftAnswer(card)]]);
  }

  reject() {
    const { card } = this;
    const isConflict = getStatus(card) === "conflict";
    const [primary] = getScopedFindings(card).filter(isUndecided);
    const answer = selectFields(getGivenState(card), isConflict ? ANSWER_FIELDS : getScopedFields(card));
    // Keeping the given class or box of an annotation that a reviewer has deleted restores it.
    if (card.row >= 0 && getAnswer(card).exists === false) answer.exists = true;
    submitChanges(this, [[card, answer]]);
    if (primary) offerSimilarRejection(primary);
  }

  remove() {
    if (this.card.row >= 0 && !canEditField(this.card, "exists")) return showToast(LOCKED_MESSAGE);
    submitChanges(this, [[this.card, { ...getGivenState(this.card), exists: false }]]);
  }

  setClass(label) {
    if (!canAssignClass(this.card, label)) return showToast(describeForbiddenClass(this.card, label));
    this.edit({ exists: true, label });
  }

  /**
   * Record `answer` and the reviewer's other input, and leave all other fields undecided. A conflict must be resolved
   * completely.
   */
  edit(answer) {
    const { card } = this;
    const edits = { ...getInputAnswer(card), ...answer };
    const disputedFields = getStatus(card) === "conflict" && edits.exists !== false ? getDisputedFields(card) : [];
    const unresolved = disputedFields.filter((field) => !(field in edits));
    if (unresolved.length || !Object.keys(edits).length) {
      clearInput(card);
      if (Object.keys(edits).length) card.edits = edits;
      renderImages([card.image]);
      return showToast(
        `The reviewers disagree on ${unresolved.map((field) => FIELD_NAMES[field]).join(" and ") || "this"}. Agree with one, or set it yourself.`,
      );
    }
    submitChanges(this, [[card, card.row === OBJECT_ROW ? { ...getEditBase(card), ...edits } : edits]]);
  }

  planBulkAction(isAccept) {
    return planFindingAnswers(
      this.card,
      this.findings.filter((finding) => isUndecided(finding) && matchesFindingFilters(finding)),
      isAccept,
    );
  }
}

function getAnnotationEntry(card) {
  return (card.entry ??= new AnnotationEntry(card));
}

/** Return the classes on the number keys: the most probable ones, and all others if the set has few. */
function getClassChoices(card) {
  const probable = [...card.topClasses, ...card.findings.map(({ label }) => label), card.given.label];
  return [...new Set([...probable, ...(classes.length <= CLASS_KEY_COUNT ? classes.keys() : [])])].slice(
    0,
    CLASS_KEY_COUNT,
  );
}

function describeState(card, state) {
  if (state.exists) return classes[state.label];
  if (card.row === OBJECT_ROW) return "no box";
  return isDetection ? "deleted" : "removed";
}

function createFigure(card, className, title, state, viewBox) {
  const neighbors = isDetection
    ? getImageStates(card.image).filter(
        ({ exists, key, box }) => exists && key !== card.key && intersectsView(box, viewBox),
      )
    : [];
  const overlays = [
    ...neighbors.map(({ box }) => createBoxOutline(box, "neighbor")),
    ...createMaskOverlays(card, state, "subject"),
  ];
  if (isDetection && state.exists) overlays.push(createBoxOutline(state.box, "subject"));
  const caption = createElement(
    "figcaption",
    "",
    createElement("span", "muted", `${title} `),
    setTitle(createElement("b", "caption", describeState(card, state))),
  );
  if (needsGeneratedMask(card, state)) caption.append(createElement("span", "muted", " · its mask is drawn by apply"));
  const frame = createFrame(card.image, viewBox, overlays, () => openEditor(card));
  return createElement("figure", className, frame, caption, createClassExamples(state.exists ? state.label : -1));
}

/** Return the part of the image that all figures of `card` show, so that their boxes can be compared. */
function getCardViewBox(card) {
  if (!isDetection) return [0, 0, 1, 1];
  const candidates = [
    card.given,
    getDraft(card),
    ...card.findings.filter(({ field }) => field === "box"),
    ...(getStatus(card) === "conflict" ? getReviewerAnswers(card) : []).map(({ answer }) => answer),
    ...getLabellingAnswers(card).map(({ state }) => state),
  ];
  const boxes = [card.image.maskBoxes?.[card.row], ...candidates.map(({ box }) => box)].filter(Boolean);
  return computeViewBox(card.image, boxes, CARD_VIEW);
}

/** Show the given state beside the draft or, in a conflict, beside each reviewer's answer. */
function createFigures(entry) {
  const { card } = entry;
  const status = getStatus(card);
  const draft = getDraft(card);
  const reviewers = status === "conflict" ? getReviewerAnswers(card) : [];
  const viewBox = getCardViewBox(card);
  const figures = reviewers.map((reviewer) => {
    const figure = createFigure(
      card,
      "after reviewer",
      reviewer.who,
      { ...getState(card), exists: true, ...reviewer.answer },
      viewBox,
    );
    figure.append(createAgreeButton(entry, card, reviewer));
    return figure;
  });
  if (!reviewers.length || hasInput(card)) {
    const isProposal = hasInput(card) || status === "undecided" || !isSameState(draft, getState(card));
    figures.push(createFigure(card, "after", isProposal ? "Proposed" : "Decided", draft, viewBox));
  }
  return createElement(
    "div",
    "figures",
    createFigure(card, "before", "Given", getGivenState(card), viewBox),
    ...figures,
  );
}

function createProposalLine(finding) {
  const { card, kind, label, confidence, isBlocked } = finding;
  const checkbox = createCheckbox(isChecked(finding, getDraft(card)), isBlocked || isClosed(card), () => {
    toggleFinding(finding);
    renderImages([card.image]);
  });
  const detail = [WRONG_CLASS, MISSING].includes(kind) ? classes[label] : "";
  const appliedNote = finding.isApplied && isUndecided(finding) ? "applied" : "";
  const cells = createFindingCells(kind, detail, confidence, isBlocked ? "cannot be edited" : appliedNote);
  const className = getScopedFindings(card).includes(finding) ? "proposal" : "proposal filtered-out";
  return setKindColor(createElement("label", className, checkbox, ...cells), kind);
}

function createClassField(entry) {
  const { card } = entry;
  const field = Object.assign(createElement("input", "class-field"), {
    placeholder: "Class (C)",
    ariaLabel: "Class",
    autocomplete: "off",
  });
  field.value = card.classQuery ?? "";
  field.setAttribute("list", "classes");
  field.oninput = () => {
    card.classQuery = field.value.trim() && field.value;
    // The rest of the card stays in the document, so that the field keeps the focus.
    const node = field.closest(".card");
    node.querySelector(".figures").replaceWith(createFigures(entry));
    node
      .querySelectorAll(".proposal")
      .forEach((line, index) => line.replaceWith(createProposalLine(card.findings[index])));
  };
  field.onkeydown = (event) => {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.key === "Escape" || !card.classQuery) {
      delete card.classQuery;
      renderImages([card.image]);
    } else if (getInputError(card)) showToast(getInputError(card));
    else entry.setClass(findClass(card.classQuery));
  };
  return field;
}

function createClassPicker(entry) {
  const { card } = entry;
  const buttons = getClassChoices(card).map((label, index) => {
    const button = createButton(
      "choice",
      () => entry.setClass(label),
      createElement("kbd", "", index + 1),
      classes[label],
    );
    return setEnabled(setTitle(button, classes[label]), canAssignClass(card, label) && !isClosed(card));
  });
  return createElement(
    "div",
    "choices",
    ...buttons,
    setEnabled(createClassField(entry), canEditField(card, "label") && !isClosed(card)),
  );
}

function createActionBar(entry) {
  const { card } = entry;
  const isOpen = !isClosed(card);
  const scope = getScopedFields(card) === ANSWER_FIELDS ? "all proposals" : `only “${getScopedFindings(card)[0].kind}”`;
  const createAction = (className, text, title, isEnabled, onclick) =>
    setEnabled(setTitle(createButton(className, onclick, text), title), isEnabled);
  return createElement(
    "div",
    "row actions",
    createAction("accept", "Accept", "Accept what is checked (A)", isOpen && canEditField(card, "exists"), () =>
      entry.accept(),
    ),
    createAction("reject", "Reject", `Reject ${scope} (R)`, isOpen, () => entry.reject()),
    createAction(
      "delete",
      isDetection ? "Delete" : "Remove",
      isDetection ? "Delete the box (D)" : "Remove the image (D)",
      isOpen && canEditField(card, "exists"),
      () => entry.remove(),
    ),
    createAction("edit", isDetection ? "Edit" : "Open", "Open the whole image (E)", true, () => openEditor(card)),
  );
}
