import { SetupError } from '../../common/errors.ts';
import { DAY_MS } from '../../common/time-units.ts';
import { defineFunction } from '../jinja/globals.ts';
import { toPythonString } from '../jinja/python-format.ts';
import { requireString, type Value } from '../jinja/values.ts';

const MONTHS = 'January February March April May June July August September October November December'.split(' ');
const WEEKDAYS = 'Sunday Monday Tuesday Wednesday Thursday Friday Saturday'.split(' ');

/** The error that a template raises with `raise_exception`. */
export class TemplateRejection extends Error {}

/** The global functions that transformers defines. */
export function createTemplateGlobals(templateDate: string | undefined): Map<string, Value> {
  const pinnedTime = templateDate === undefined ? undefined : parseTemplateDate(templateDate);
  return new Map([
    defineStrftimeNow(pinnedTime),
    defineFunction('raise_exception', 'message', (message) => {
      throw new TemplateRejection(toPythonString(message));
    }),
  ]);
}

/** If `time` is undefined, the function formats the current time. */
export function defineStrftimeNow(time: Date | undefined) {
  return defineFunction('strftime_now', 'format', (format) =>
    strftime(time ?? new Date(), requireString(format, 'format')),
  );
}

function parseTemplateDate(templateDate: string): Date {
  const date = new Date(`${templateDate}T00:00`);
  if (strftime(date, '%Y-%m-%d') !== templateDate) {
    throw new SetupError(`The template date must be a valid date in the format YYYY-MM-DD, got "${templateDate}".`);
  }
  return date;
}

/** Python's `strftime` in the C locale. */
function strftime(date: Date, format: string): string {
  const [year, month, day, hour] = [date.getFullYear(), date.getMonth(), date.getDate(), date.getHours()];
  const [monthName = '', weekday = ''] = [MONTHS[month], WEEKDAYS[date.getDay()]];
  const padNumber = (number: number, width = 2) => String(number).padStart(width, '0');
  const fields: Record<string, string> = {
    Y: String(year),
    y: padNumber(year % 100),
    m: padNumber(month + 1),
    d: padNumber(day),
    e: String(day).padStart(2),
    j: padNumber((Date.UTC(year, month, day) - Date.UTC(year, 0, 0)) / DAY_MS, 3),
    B: monthName,
    b: monthName.slice(0, 3),
    A: weekday,
    a: weekday.slice(0, 3),
    H: padNumber(hour),
    I: padNumber(hour % 12 || 12),
    p: hour < 12 ? 'AM' : 'PM',
    M: padNumber(date.getMinutes()),
    S: padNumber(date.getSeconds()),
    '%': '%',
  };
  return format.replace(/%(-?)(.)/g, (directive, unpadded: string, letter: string) => {
    const field = fields[letter];
    if (field === undefined) throw new Error(`strftime_now does not support the directive ${directive}`);
    return unpadded ? field.replace(/^[0 ]+(?=.)/, '') : field;
  });
}
