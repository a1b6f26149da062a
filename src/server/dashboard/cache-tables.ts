import { formatCount } from '../../common/format.ts';
import type { TreeView, TreeViewLease, TreeViewSegment } from '../routes/dashboard-schemas.ts';
import { createSpan, getElement, updateChildren } from './dom.ts';
import { SortableTable, type TableColumn } from './sortable-table.ts';
import { escapeInvisibleCharacters, formatDuration, formatPreview } from './text-format.ts';

const LEASE_KIND_LABELS = { pin: 'pin', named_cache: 'named cache', breakpoint: 'breakpoint' };

/** `remainingMs` is Infinity for a lease that never expires. */
type LeaseRow = TreeViewLease & { readonly remainingMs: number };

function defineCountColumn<Row>(title: string, description: string, getCount: (row: Row) => number): TableColumn<Row> {
  return { title, description, getSortKey: getCount, createContent: (row) => [formatCount(getCount(row))] };
}

function createPreview(row: TreeViewSegment | LeaseRow): HTMLElement {
  const title = formatPreview(row);
  return Object.assign(createSpan(row.text === undefined ? 'muted' : 'prompt', title), { title });
}

const PREFIX_COLUMNS: TableColumn<TreeViewSegment>[] = [
  {
    title: 'Text',
    description: 'The text after the last branch point',
    isAscendingFirst: true,
    getSortKey: formatPreview,
    createContent: (row) => [createPreview(row), row.leased && createSpan('note legend-item leased', 'leased')],
  },
  defineCountColumn('Tokens', 'The tokens after the last branch point', ({ tokenCount }) => tokenCount),
  defineCountColumn('Length', 'The tokens from the start of the prompt', ({ start, tokenCount }) => start + tokenCount),
  defineCountColumn('Reuses', 'The requests that reused this text', ({ reuseCount }) => reuseCount),
];

const LEASE_COLUMNS: TableColumn<LeaseRow>[] = [
  {
    title: 'Text',
    description: 'The start of the leased prefix, and the kind and id of the lease',
    isAscendingFirst: true,
    getSortKey: formatPreview,
    createContent: (row) => [
      createPreview(row),
      createSpan(
        'note',
        `${LEASE_KIND_LABELS[row.kind]} · `,
        createSpan('lease-id', escapeInvisibleCharacters(row.id)),
      ),
    ],
  },
  defineCountColumn('Tokens', 'The length of the leased prefix', ({ tokens }) => tokens),
  {
    title: 'Expires in',
    description: 'The time until the lease expires, unless it is renewed',
    isAscendingFirst: true,
    getSortKey: ({ remainingMs }) => remainingMs,
    createContent: ({ remainingMs, expires_at }) => [
      expires_at === null ? 'never' : Object.assign(createSpan('', formatDuration(remainingMs)), { title: expires_at }),
    ],
  },
];

/** The tables of the largest prefixes and of leases. */
export class CacheTables {
  private readonly prefixTable = new SortableTable('prefixes', PREFIX_COLUMNS, 1, 'No prefixes.');
  private readonly leaseTable = new SortableTable(
    'leases',
    LEASE_COLUMNS,
    1,
    'No leases. A pin, a named cache or a cache breakpoint creates one.',
  );

  render({ segments, segmentCount, leases, leaseCount }: TreeView, nowMs: number): void {
    const leaseRows = leases
      .map((lease) => ({ ...lease, remainingMs: lease.expires_at ? Date.parse(lease.expires_at) - nowMs : Infinity }))
      .filter(({ remainingMs }) => remainingMs > 0);
    this.prefixTable.render(segments);
    this.leaseTable.render(leaseRows);
    renderRowCount('prefixes-count', segments.length, segmentCount);
    renderRowCount('leases-count', leaseRows.length, leaseCount - (leases.length - leaseRows.length));
  }

  clear(): void {
    this.prefixTable.render([]);
    this.leaseTable.render([]);
  }
}

function renderRowCount(id: string, rowCount: number, totalCount: number): void {
  const totalText = formatCount(totalCount);
  updateChildren(getElement(id), totalCount > 0 && (rowCount < totalCount ? `${rowCount} of ${totalText}` : totalText));
}
