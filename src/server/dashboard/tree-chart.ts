import { formatCount, pluralize } from '../../common/format.ts';
import type { TreeView, TreeViewNode } from '../routes/dashboard-schemas.ts';
import {
  type Child,
  createDiv,
  createEmptyState,
  createLegendItem,
  createSpan,
  getElement,
  updateChildren,
} from './dom.ts';
import { formatPreview } from './text-format.ts';
import { type BranchSet, computeTreeLayout, getChildren, sumSubtreeTokens, type TreeRect } from './tree-layout.ts';

/** The minimum reuse count for each heat class. */
const HEAT_THRESHOLDS = [0, 1, 3, 10, 30];
const MAX_ROW_COUNT = 15;
const LABEL_PADDING_PX = 12;

const textMeasurer = Object.assign(document.createElement('canvas').getContext('2d')!, {
  font: '650 11px system-ui, sans-serif',
});

const getHeatClass = (reuseCount: number) => `heat-${HEAT_THRESHOLDS.findLastIndex((min) => reuseCount >= min)}`;

/** It holds ids, so that it applies to later snapshots too. */
interface TreeZoom {
  readonly rootIds: ReadonlySet<number>;
  /** The branches of a remainder that the server did not list. */
  readonly unlistedCount: number;
  readonly unlistedTokens: number;
}

/** An icicle chart of the radix tree. A click zooms in on a node or on a remainder. */
export class TreeChart {
  private readonly container = getElement('tree');
  private tree?: TreeView;
  private zoom?: TreeZoom;
  private rects: TreeRect[] = [];
  private hoveredIndex = -1;

  constructor() {
    const getRectIndex = ({ target }: Event) =>
      Number((target as Element).closest<HTMLElement>('.node')?.dataset.index ?? -1);
    this.container.addEventListener('click', (event) => this.zoomIn(this.rects[getRectIndex(event)]));
    this.container.addEventListener('pointerover', (event) => this.renderCaption(getRectIndex(event)));
    this.container.addEventListener('pointerleave', () => this.renderCaption(-1));
    getElement('tree-zoom-out').addEventListener('click', () => this.setZoom(undefined));
    addEventListener('resize', () => this.tree && this.render(this.tree));
  }

  render(tree: TreeView): void {
    this.tree = tree;
    const zoomedRoots = this.zoom && findZoomedRoots(tree, this.zoom);
    if (!zoomedRoots) this.zoom = undefined;
    this.rects = computeTreeLayout(tree, zoomedRoots ?? getChildren(tree, undefined), MAX_ROW_COUNT);
    const chartWidth = this.container.clientWidth;
    const elements = this.rects.map((rect, index) => {
      const element =
        'remainder' in rect
          ? createRemainderElement(rect.remainder, rect.width * chartWidth)
          : createNodeElement(tree.nodes[rect.nodeIndex]!, rect.width * chartWidth);
      element.dataset.index = String(index);
      for (const side of ['left', 'top', 'width', 'height'] as const) element.style[side] = `${100 * rect[side]}%`;
      return element;
    });
    getElement('tree-zoom-out').hidden = !this.zoom;
    renderLegend(tree.checkpointCount !== undefined);
    updateChildren(
      this.container,
      elements.length > 0 ? createDiv('nodes', ...elements) : createEmptyState('Nothing is cached yet.'),
    );
    this.renderCaption(this.hoveredIndex);
  }

  clear(): void {
    this.tree = undefined;
    this.rects = [];
    this.container.replaceChildren();
    this.renderCaption(-1);
  }

  private zoomIn(rect: TreeRect | undefined): void {
    if (!rect) return;
    const tree = this.tree!;
    const remainder = 'remainder' in rect ? rect.remainder : undefined;
    const indices = 'remainder' in rect ? rect.remainder.nodeIndices : [rect.nodeIndex];
    if (indices.length === 0) return;
    this.setZoom({
      rootIds: new Set(indices.map((index) => tree.nodes[index]!.id)),
      unlistedCount: remainder ? remainder.branchCount - indices.length : 0,
      unlistedTokens: remainder ? remainder.tokenCount - sumSubtreeTokens(tree, indices) : 0,
    });
  }

  private setZoom(zoom: TreeZoom | undefined): void {
    this.zoom = zoom;
    if (this.tree) this.render(this.tree);
  }

  private renderCaption(hoveredIndex: number): void {
    this.hoveredIndex = hoveredIndex;
    updateChildren(
      getElement('tree-caption'),
      ...(this.tree ? createCaption(this.tree, this.rects[hoveredIndex]) : []),
    );
  }
}

/** Undefined if the snapshot no longer has any of the roots. */
function findZoomedRoots(tree: TreeView, { rootIds, unlistedCount, unlistedTokens }: TreeZoom): BranchSet | undefined {
  const nodeIndices = tree.nodes.flatMap(({ id }, index) => (rootIds.has(id) ? index : []));
  if (nodeIndices.length === 0) return undefined;
  const tokenCount = sumSubtreeTokens(tree, nodeIndices) + unlistedTokens;
  return { nodeIndices, branchCount: nodeIndices.length + unlistedCount, tokenCount };
}

function renderLegend(hasCheckpoints: boolean): void {
  updateChildren(
    getElement('tree-legend'),
    ...HEAT_THRESHOLDS.map((min) => createLegendItem(getHeatClass(min), min === 0 ? 'never reused' : `${min}+`)),
    createLegendItem('leased', 'leased'),
    hasCheckpoints && createLegendItem('checkpoint', 'checkpoint'),
  );
}

/** Uses the first of `countTexts` that fits, because a clipped number would read as another number. */
function createLabel(countTexts: readonly string[], widthPx: number, preview?: string): Child {
  const countText = countTexts.find((text) => textMeasurer.measureText(text).width <= widthPx - LABEL_PADDING_PX);
  const hasPreview = preview !== undefined && widthPx >= 64;
  return countText && createDiv('label', createSpan('count', countText), hasPreview && createSpan('prompt', preview));
}

function createCheckpointMarker({ start, tokenCount }: TreeViewNode, position: number): HTMLElement {
  const marker = createDiv('checkpoint');
  marker.style.left = `${(100 * (position - start)) / tokenCount}%`;
  return marker;
}

function createNodeElement(node: TreeViewNode, widthPx: number): HTMLElement {
  const { tokenCount, reuseCount, leased, checkpoints = [] } = node;
  const reuseText = reuseCount > 0 ? ` × ${formatCount(reuseCount)}` : '';
  const count = formatCount(tokenCount);
  return createDiv(
    `node zoomable ${getHeatClass(reuseCount)}${leased ? ' leased' : ''}`,
    createLabel([pluralize(tokenCount, 'token') + reuseText, count + reuseText, count], widthPx, formatPreview(node)),
    ...checkpoints.map((position) => createCheckpointMarker(node, position)),
  );
}

const formatRemainder = ({ branchCount, tokenCount }: BranchSet) =>
  `${pluralize(branchCount, 'more branch', 'more branches')}, ${pluralize(tokenCount, 'token')}`;

function createRemainderElement(remainder: BranchSet, widthPx: number): HTMLElement {
  const count = formatCount(remainder.branchCount);
  return createDiv(
    `node remainder${remainder.nodeIndices.length > 0 ? ' zoomable' : ''}`,
    createLabel([formatRemainder(remainder), `${count} more`, `+${count}`], widthPx),
  );
}

function createCaption({ nodes, nodeCount, cachedTokens }: TreeView, hovered: TreeRect | undefined): Child[] {
  if (nodeCount === 0) return [];
  if (!hovered) {
    const size = `${pluralize(cachedTokens, 'distinct token')} in ${pluralize(nodeCount, 'node')}.`;
    return [`${size} Prompts read from left to right, and "× 3" means reused three times. Click to zoom.`];
  }
  if ('remainder' in hovered) return [formatRemainder(hovered.remainder)];
  const node = nodes[hovered.nodeIndex]!;
  const { start, tokenCount, reuseCount, leased, checkpoints } = node;
  const checkpointsText = checkpoints ? `, ${pluralize(checkpoints.length, 'checkpoint')}` : '';
  const range = `Tokens ${formatCount(start + 1)} to ${formatCount(start + tokenCount)}`;
  return [
    `${range}, reused ${pluralize(reuseCount, 'time')}${leased ? ', leased' : ''}${checkpointsText}`,
    createSpan('prompt', formatPreview(node)),
  ];
}
