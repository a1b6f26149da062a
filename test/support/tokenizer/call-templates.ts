// Small templates, one for each way of writing tool calls. In `call`, `name`, `values` and `id` are the call's fields.

const formatArguments = (text, separator = '') =>
  `{% for key, value in values.items() %}${text}{{ '${separator}' if not loop.last }}{% endfor %}`;
const TAGGED_VALUE = '{{ value if value is string else value | tojson }}';
const JSON_VALUES = '{{ values | tojson }}';
const JSON_CALL = `{"name": "{{ name }}", "arguments": ${JSON_VALUES}}`;
const PYTHON_VALUE =
  "{{ value | tojson | replace('null', 'None') | replace('true', 'True') | replace('false', 'False') }}";

export const CALL_FORMATS = {
  markerPerCall: { call: `[TOOL_CALLS]{{ name }}[ARGS]${JSON_VALUES}`, reasoning: ['[THINK]', '[/THINK]'] },
  idAfterName: { call: `[TOOL_CALLS]{{ name }}[CALL_ID]{{ id }}[ARGS]${JSON_VALUES}` },
  idBeforeName: { start: '<calls>', call: `<call>{{ id }}<name>{{ name }}<args>${JSON_VALUES}</call>` },
  fenced: {
    start: '<｜calls｜>',
    call: `<｜call｜>function<｜sep｜>{{ name }}\n\`\`\`json\n${JSON_VALUES}\n\`\`\`<｜end｜>`,
    separator: '\n',
    end: '<｜done｜>',
  },
  nameInTag: { call: `<function={{ name }}>${JSON_VALUES}</function>`, turnEnd: '<|eom|>' },
  nameAsKey: { start: '<|tools|>[', call: `{"{{ name }}": ${JSON_VALUES}}`, separator: ', ', end: ']<|/tools|>' },
  markerInPrompt: { textStart: '>>>all\n', call: '>>>{{ name }}\n{{ "" + values }}', promptEnd: '>>>' },
  taggedList: { start: '<CALLS>[', call: JSON_CALL, separator: ', ', end: ']</CALLS>' },
  bareList: { start: '[', call: JSON_CALL, separator: ', ', end: ']', dropsText: true },
  keyTags: {
    call: `<tool_call>{{ name }}${formatArguments(`<key>{{ key }}</key>\n<value>${TAGGED_VALUE}</value>`)}</tool_call>`,
  },
  cdata: {
    call: `<function name="{{ name }}">${formatArguments(
      `<param name="{{ key }}">{% if '<' in value | string %}<![CDATA[{{ value }}]]>{% else %}{{ value }}{% endif %}</param>`,
    )}</function>`,
    separator: '\n',
  },
  pythonic: {
    start: '[',
    call: `{{ name }}(${formatArguments(`{{ key }}=${PYTHON_VALUE}`, ', ')})`,
    separator: ', ',
    end: ']',
    dropsText: true,
  },
  taggedPythonic: {
    start: '<calls>',
    call: `{{ name }}(${formatArguments('{{ key }}={{ value | tojson }}', ', ')})`,
    separator: '\n',
    end: '</calls>',
  },
};

/** These write strings as they write other values, which no grammar allows. */
export const UNTYPED_FORMATS = {
  pythonic: { ...CALL_FORMATS.pythonic, call: `{{ name }}(${formatArguments('{{ key }}={{ value }}', ', ')})` },
  delimited: { call: `<call>call:{{ name }}{{ '{' }}${formatArguments('{{ key }}:<q>{{ value }}<q>', ',')}}</call>` },
};

/** With `reasoning`, the template reads it from a content block. */
export function createCallTemplateSource(format): string {
  const { start = '', call, separator = '', end = '', turnEnd = '<|end|>', textStart = '', promptEnd = '' } = format;
  const { reasoning = ['', ''], dropsText = false, omitsTools = false, condition = 'message.tool_calls' } = format;
  return `${omitsTools ? '' : '{{ tools | tojson if tools }}'}{% for message in messages %}<|{{ message.role }}|>
    {%- if message.content is string or message.content is none -%}
      {% if message.content and not (${dropsText} and message.tool_calls) -%}
        {% if message.role == 'assistant' %}${textStart}{% endif %}{{ message.content }}
      {%- endif %}
    {%- else %}${reasoning[0]}{{ message.content[0].thinking }}${reasoning[1]}{{ message.content[1].text }}{% endif -%}
    {% if ${condition} %}${start}{% for entry in message.tool_calls -%}
      {% set name, values, id = entry.function.name, entry.function.arguments, entry.id %}${call}
      {{- '${separator}' if not loop.last }}{% endfor %}${end}${turnEnd}
    {%- else %}<|end|>{% endif %}{% endfor %}{{ '<|assistant|>${promptEnd}' if add_generation_prompt }}`;
}
