// An entry is one item of the list. It shows one card or several, and turns a command into answers.
// To add a type of entry, extend Entry and create its instances in `collectEntries` (list.js).
const STATUS_LABELS = {
  conflict: "conflict",
  undecided: "undecided",
  partial: "partly decided",
  pending: "decided here",
  done: "in dataset/",
  closed: "image removed",
  complete: "image complete",
};

/**
 * A subclass sets `key`, `image`, `cards` and `findings` (for the filters), and implements:
 *   getPriority()              the sort key, highest first
 *   createBody()               the nodes below the heading
 *   accept(), reject(), remove()   the commands of the keys A, R and D, which call `submitChanges`
 *   planBulkAction(isAccept)   what Accept all or Reject all would do, as in bulk.js
 */
class Entry {
  /** Return the most urgent status among the cards. */
  getStatus() {
    const statuses = this.cards.map(getStatus);
    return Object.keys(STATUS_LABELS).find((status) => statuses.includes(status));
  }

  /** Return every image that the entry shows. */
  getImages() {
    return this.cards.map(({ image }) => image);
  }

  /** Return the text that follows the image's name in the heading. */
  getIdentifier() {
    return "";
  }

  render() {
    const status = this.getStatus();
    const heading = createElement(
      "div",
      "row",
      createImageName(this.image),
      createElement("b", "id", this.getIdentifier()),
    );
    if (this.image.split && splits.length > 1) heading.append(createElement("span", "muted", this.image.split));
    const fieldValue = this.card && getFieldValue(this.card);
    if (fieldValue) heading.append(setTitle(createElement("span", "field-value", fieldValue)));
    heading.append(createElement("span", "status", STATUS_LABELS[status]));
    return Object.assign(createElement("article", `card ${status}`, heading, ...this.createBody()), {
      entry: this,
      tabIndex: -1,
    });
  }
}

function createImageName(image) {
  const text = createElement("bdi", "", image.shortName ?? image.name);
  return setTitle(createElement("div", "name muted", text), image.path ?? image.name);
}

function createFindingCells(kind, detail, confidence, note = "") {
  const confidenceCell = createElement("span", "muted", `${note} ${formatConfidence(confidence)}`);
  return [createElement("span", "kind", kind), createElement("span", "detail", detail), confidenceCell];
}

/** List the ledger's decisions on `card`. */
function createDecisionLines(card) {
  return (getResolution(card)?.decisions ?? []).map(({ who, when, text }) =>
    setTitle(createElement("p", "answer muted", `${who}: ${text}`), when),
  );
}

/** Return a button that resolves the conflict on `card` with one reviewer's `answer`. */
function createAgreeButton(entry, card, { who, answer }, text = "Agree") {
  const agree = () => submitChanges(entry, [[card, { ...getState(card), exists: true, ...answer }]]);
  return setTitle(createButton("choice agree", agree, text), `Take the answer of ${who}`);
}
