export type Child = Node | string | false | undefined;

export function getElement<ElementType extends HTMLElement = HTMLElement>(id: string): ElementType {
  return document.getElementById(id) as ElementType;
}

/** Strings become text nodes, never markup. */
export function createElement(tag: keyof HTMLElementTagNameMap, className: string, ...children: Child[]): HTMLElement {
  const element = document.createElement(tag);
  if (className) element.className = className;
  return setChildren(element, ...children);
}

export function setChildren(parent: HTMLElement, ...children: Child[]): HTMLElement {
  parent.replaceChildren(...children.filter((child) => child !== false && child !== undefined));
  return parent;
}

/** Like `setChildren`, but leaves an unchanged subtree in place, so that a text selection survives a poll. */
export function updateChildren(parent: HTMLElement, ...children: Child[]): void {
  const next = setChildren(parent.cloneNode() as HTMLElement, ...children);
  if (!next.isEqualNode(parent)) parent.replaceChildren(...next.childNodes);
}

export const createDiv = (className: string, ...children: Child[]) => createElement('div', className, ...children);
export const createSpan = (className: string, ...children: Child[]) => createElement('span', className, ...children);
export const createEmptyState = (text: string) => createElement('p', 'empty', text);

export interface BarSegment {
  readonly colorClass: string;
  readonly value: number;
}

export function createStackedBar(segments: readonly BarSegment[], total: number): HTMLElement {
  const elements = segments.map(({ colorClass, value }) => {
    const element = createSpan(colorClass);
    element.style.width = `${(100 * value) / (total || 1)}%`;
    return element;
  });
  return createSpan('bar', ...elements);
}

export const createLegendItem = (colorClass: string, label: string) => createSpan(`legend-item ${colorClass}`, label);

export function createButton(className: string, onClick: () => void, ...children: Child[]): HTMLElement {
  const button = createElement('button', className, ...children);
  button.setAttribute('type', 'button');
  button.addEventListener('click', onClick);
  return button;
}

/** A name on the left and its value on the right. */
export const createStatRow = (name: Child, value: string) =>
  createDiv('stat-row', createSpan('', name), createSpan('muted', value));
