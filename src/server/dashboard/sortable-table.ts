import { type Child, createButton, createElement, createEmptyState, getElement, updateChildren } from './dom.ts';

export interface TableColumn<Row> {
  readonly title: string;
  readonly description: string;
  /** The direction of the first sort by this column. The default is descending. */
  readonly isAscendingFirst?: boolean;
  getSortKey(row: Row): number | string;
  createContent(row: Row): Child[];
}

/** Renders into the element `id`, and is labeled by `id`-title. The first column holds the row headers. */
export class SortableTable<Row> {
  private readonly container: HTMLElement;
  private readonly columns: readonly TableColumn<Row>[];
  /** Never replaced, so that a poll does not move the keyboard focus. */
  private readonly headerCells: HTMLElement[];
  private readonly body = createElement('tbody', '');
  private readonly table: HTMLElement;
  private readonly emptyState: HTMLElement;
  private rows: readonly Row[] = [];
  private sortOrder: { columnIndex: number; isAscending: boolean };

  constructor(id: string, columns: readonly TableColumn<Row>[], sortColumnIndex: number, emptyText: string) {
    this.container = getElement(id);
    this.columns = columns;
    this.sortOrder = { columnIndex: sortColumnIndex, isAscending: false };
    this.headerCells = columns.map(({ title, description }, index) => {
      const button = createButton('', () => this.sortBy(index), title);
      button.title = description;
      return Object.assign(createElement('th', '', button), { scope: 'col' });
    });
    const head = createElement('thead', '', createElement('tr', '', ...this.headerCells));
    this.table = createElement('table', '', head, this.body);
    this.table.setAttribute('aria-labelledby', `${id}-title`);
    this.emptyState = createEmptyState(emptyText);
    this.container.append(this.table, this.emptyState);
    this.render([]);
  }

  render(rows: readonly Row[]): void {
    this.rows = rows;
    const { columnIndex, isAscending } = this.sortOrder;
    const { getSortKey } = this.columns[columnIndex]!;
    const sortedRows = rows.toSorted((a, b) => (isAscending ? 1 : -1) * compareKeys(getSortKey(a), getSortKey(b)));
    for (const [index, cell] of this.headerCells.entries()) {
      cell.ariaSort = index !== columnIndex ? null : isAscending ? 'ascending' : 'descending';
    }
    // Cell by cell, so that a countdown in one cell does not clear a selection or a reading position in another.
    while (this.body.childElementCount > rows.length) this.body.lastChild!.remove();
    for (const [rowIndex, row] of sortedRows.entries()) {
      const { children: cells } = this.body.children[rowIndex] ?? this.body.appendChild(this.createRowElement());
      for (const [index, column] of this.columns.entries()) {
        updateChildren(cells[index] as HTMLElement, ...column.createContent(row));
      }
    }
    this.table.hidden = rows.length === 0;
    this.emptyState.hidden = rows.length > 0;
  }

  private createRowElement(): HTMLElement {
    const rowHeader = Object.assign(createElement('th', ''), { scope: 'row' });
    return createElement('tr', '', rowHeader, ...this.columns.slice(1).map(() => createElement('td', '')));
  }

  private sortBy(columnIndex: number): void {
    const isReversal = columnIndex === this.sortOrder.columnIndex;
    const isAscending = isReversal ? !this.sortOrder.isAscending : this.columns[columnIndex]!.isAscendingFirst === true;
    this.sortOrder = { columnIndex, isAscending };
    this.render(this.rows);
    this.container.scrollTop = 0;
  }
}

function compareKeys(first: number | string, second: number | string): number {
  if (typeof first === 'string') return first.localeCompare(String(second), undefined, { numeric: true });
  // The difference of two infinite keys is NaN.
  return first - Number(second) || 0;
}
