// Start-up.

function populateOptions() {
  classes.forEach((name, label) => {
    for (const id of ["class", "proposed"]) getElement(id).add(new Option(name, label));
    getElement("classes").append(new Option(name, name));
  });
  for (const name of splits.filter(Boolean)) getElement("split").add(new Option(name, name));
  getElement("split").hidden = splits.length < 2;
  if (data.sample.length) getElement("group").add(new Option("The sample", SAMPLE_GROUP));
  for (const { title, key } of habits) getElement("group").add(new Option(title, key));
  getElement("group").hidden = getElement("group").length < 2;
  if (!data.new) getElement("status").querySelector("[value=new]").remove();
}

function handleFilterChange({ target }) {
  // While a reviewer types to select an option, the remaining letters must not become shortcuts.
  if (isPointerInput) target.blur();
  applyFilters();
  if (scrollY > getElement("cards").offsetTop) moveCursor(0);
}

function handleStorageChange({ key }) {
  if (key === DOWNLOADED_KEY) downloadedVersions = new Set(readStorage(DOWNLOADED_KEY));
  else if (key?.startsWith(ACTION_PREFIX)) loadActions();
  else return;
  renderList();
  renderEditor();
}

function bindToolbarEvents() {
  // A text field fires `change` as it loses the focus, which would replace the card that is being clicked.
  for (const id of FILTER_IDS.filter((id) => id !== "search")) getElement(id).onchange = handleFilterChange;
  getElement("search").oninput = () => applyFilters();
  getElement("previous").onclick = () => moveCursor(getPageStart() - PAGE_SIZE);
  getElement("next").onclick = () => moveCursor(getPageStart() + PAGE_SIZE);
  getElement("long-tail").onclick = toggleLongTail;
  getElement("accept-all").onclick = () => answerAll(true);
  getElement("reject-all").onclick = () => answerAll(false);
  getElement("show-sample").onclick = () => toggleGroup(SAMPLE_GROUP);
  getElement("undo").onclick = undoDecision;
  getElement("reviewer").onchange = saveReviewerName;
  getElement("download").onclick = () => {
    downloadDecisions();
    renderProgress();
  };
}

function restoreView() {
  const view = readStorage(VIEW_KEY) ?? {};
  history.scrollRestoration = "manual";
  writeFilters(view.filters ?? {});
  filters.showsLongTail = !!view.filters?.showsLongTail;
  applyFilters(view.key);
  if (list.cursor) moveCursor(list.cursor);
}

function startPage() {
  renderOverview();
  if (summary.groups.length) renderGroups();
  populateOptions();
  getElement("reviewer").value = readStorage(REVIEWER_KEY)?.name ?? "";
  loadActions();
  importFormat1Decisions();
  renderHabits();
  restoreView();
  bindToolbarEvents();
  bindInputEvents();
  bindEditorEvents();
  window.addEventListener("storage", handleStorageChange);
  window.addEventListener("beforeunload", (event) => hasStorageError && event.preventDefault());
}

startPage();
