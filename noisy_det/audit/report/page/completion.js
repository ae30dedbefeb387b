// Marking an image complete, and the entries of the images that `noisy-det sample` has selected for that.

/** Record as the reviewer's own whatever the model or a habit's decision has settled, and close all other findings. */
function markComplete(image) {
  if (isImageRemoved(image)) return showToast("This image has been removed, so it cannot be marked complete.");
  if (image.cards.some((card) => getStatus(card) === "conflict"))
    return showToast("Resolve this image's conflicts before you mark it complete.");
  const undecided = image.cards.flatMap((card) => card.findings).filter(isUndecided);
  const frozen = image.cards.filter(
    (card) => hasHabitAnswer(card) || card.findings.some((finding) => finding.isApplied && isUndecided(finding)),
  );
  const changes = frozen.map((card) => [card, getState(card)]);
  image.cards.forEach(clearInput);
  recordAction(changes, true, { completes: image.index });
  renderCompletionChange(image);
  const closedCount = undecided.filter((finding) => !finding.isApplied && isInShortList(finding)).length;
  if (closedCount)
    showToast(
      `Marked complete, which rejects ${formatCount(closedCount, "suggestion")}.`,
      createButton("undo", undoDecision, "Undo"),
    );
}

/** The answers that the completion froze stay. */
function reopenImage(image) {
  const completionIds = getCompletionIds(image);
  const stored = [...ledgerIds].filter((id) => completionIds.some((prefix) => id.startsWith(prefix)));
  const local = completionIds.filter((id) => !ledgerIds.has(id)).flatMap((id) => listCompletionIds(image, id));
  recordAction([], true, { reopens: image.index, withdraws: [...stored, ...local] });
  renderCompletionChange(image);
}

function toggleCompletion(image) {
  if (isImageComplete(image)) reopenImage(image);
  else markComplete(image);
}

function toggleEditorCompletion() {
  toggleCompletion(editor.card.image);
}

function renderCompletionChange(image) {
  hideToast();
  renderImages([image]);
  renderProgress();
}

function renderCompletionButton(image) {
  const button = getElement("complete");
  button.ariaPressed = isImageComplete(image);
  button.replaceChildren(isImageComplete(image) ? "Complete " : "Mark complete ", createElement("kbd", "", "M"));
}

/** An image is judged at full size, so every command of this entry opens the editor. */
class SampleEntry extends Entry {
  constructor(image) {
    super();
    const card = isDetection || !image.boxes.length ? getImageCard(image) : getCard(`${image.index}:0`);
    Object.assign(this, { key: `sample:${image.index}`, image, cards: [card], findings: [] });
  }

  getPriority() {
    return 0;
  }

  getStatus() {
    if (isImageRemoved(this.image)) return "closed";
    return isImageComplete(this.image) ? "complete" : "undecided";
  }

  createBody() {
    const { image } = this;
    const states = getImageStates(image).filter(({ exists }) => exists);
    const overlays = isDetection ? states.map(({ box }) => createBoxOutline(box, "neighbor")) : [];
    const caption = isDetection ? formatCount(states.length, "annotation") : (classes[states[0]?.label] ?? "");
    return [
      createFrame(image, getFullView(image), overlays, () => this.accept()),
      createElement(
        "div",
        "row",
        caption,
        createButton("edit push-right", () => this.accept(), "Open"),
      ),
    ];
  }

  accept() {
    openEditor(this.cards[0]);
  }

  reject() {
    this.accept();
  }

  remove() {
    this.accept();
  }

  planBulkAction() {
    return { changes: [], findings: [] };
  }
}

const sampleEntries = data.sample.map((index) => new SampleEntry(data.images[index]));

function renderSampleBanner() {
  const completeCount = sampleEntries.filter(({ image }) => isImageComplete(image)).length;
  const progress = `${formatNumber(completeCount)} of ${formatCount(sampleEntries.length, "sampled image")} complete.`;
  getElement("sample").hidden = !sampleEntries.length;
  getElement("sample-progress").textContent = `${progress} Correct each one, and mark it complete.`;
  getElement("show-sample").textContent = filters.group === SAMPLE_GROUP ? "Show the findings" : "Show the sample";
}
