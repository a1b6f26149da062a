"""Handwritten templates for record_text.py. They use the variables of template_generator.py."""

TEMPLATES = r"""
{% for x in l %}a{{ x }}{% if x == 1 %}{% break %}{% endif %}b{% endfor %}
{% for x in l %}a{{ x }}{% if x == 1 %}{% continue %}{% endif %}b{% endfor %}
{% for x in l %}{% for y in l %}{{ y }}{% break %}{% endfor %}{{ x }}{% endfor %}
{% for x in l %}{{ x }}{% break %}{% else %}else{% endfor %}
{% for x in l %}{% for y in u %}{% else %}{{ x }}{% break %}{% endfor %}after{% endfor %}
{% for x in l %}{% set y %}dropped{% continue %}{% endset %}{{ y }}{% endfor %}
{% break %}
{% for x in l %}{% macro m() %}{% break %}{% endmacro %}{% endfor %}
{% for x in (l if false) %}{{ x }}{% else %}none{% endfor %}
{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x ~ '@' ~ loop.depth }};{% endfor %}
{% for a, (b, c) in [[1, 'xy']] %}{{ a }}{{ b }}{{ c }}{% endfor %}
{% for a, b in [[1, 2], [3, 4]] if a %}{{ loop.nextitem }}{% endfor %}
{% for a, b in [[1, 2, 3]] %}{% endfor %}
{% for x in n %}{% endfor %}
{% for x in l %}{{ y is defined }}{% set y = x %}{% endfor %}{{ y is defined }}
{% for x in [1] %}{{ i }}{% endfor %}{% set i = 4 %}{{ i }}
{% macro m() %}{{ i }}{% endmacro %}{{ m() }}{% if yes %}{% set i = 4 %}{% endif %}{{ m() }}
{% macro m() %}{{ x }}{% endmacro %}{% for x in l %}{{ m() }}{% endfor %}
{% macro m(a, b=a, c=2) %}{{ [a, b, c] }}{% endmacro %}{{ m() }}{{ m(none, c=u) }}
{% macro m(k) %}{{ k * m(k - 1) | int if k else 1 }}{% endmacro %}{{ m(5) }}
{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}
{% macro m(a) %}{{ a }}{% endmacro %}{{ m(**{'a': 1}) }}{{ m(*u) }}
{% set g = l | select %}{{ g | first }}{{ g | list }}{{ g | list }}
{{ 'truthy' if empty | select else 'falsy' }}
{{ l | select | length }}
{% set j = joiner('/') %}{% for x in l %}{{ j() }}{{ x }}{% endfor %}
{% set ns = namespace(a=1) %}{% set ns.a, b = 2, 3 %}{{ ns.a }}{{ ns['a'] }}{{ ns.b }}{{ b }}
{% set d.a = 1 %}
{% set ns = namespace(_a=1) %}
{{ '😀é' | length }} {{ '😀é'[1] }} {{ '😀é'[::-1] }} {{ '😀😁'.strip('😁') }} {{ '\uffff' < '😀' }}
{{ tag == '<s>' }} {{ '<s>' | length }} {{ '<s>' in s }} {{ s.split('<s>') }} {{ d['<s>'] }} {{ {'<s>': 1}[tag] }}
{{ u }}|{{ [u] }}|{{ u | length }}|{{ u | list }}|{{ u ~ 1 }}|{{ u == u }}|{{ u == none }}|{{ u is none }}|{{ 1 in u }}
{{ u | default(1) }} {{ n | default(1) }} {{ n | default(1, true) }} {{ d.get('a', 1) }} {{ d.get('z') }}
{{ u is iterable }} {{ u is sequence }} {{ u is mapping }} {{ u is callable }} {{ u is string }} {{ u is false }}
{{ u.a }}
{{ u[0] }}
{{ u() }}
{{ u + 'a' }}
{{ 'a' + u }}
{{ 'a' + n }}
{{ 'a' + 1 }}
{{ u > 0 }}
{{ u in 'a' }}
{{ u | int }}
{{ u | tojson }}
{{ {'a': u} | tojson }}
{{ d['items'] }} {{ d.items is callable }} {{ d.update is defined }} {{ d['update'] }} {{ s.title is defined }}
{{ l.append(1) }}
{{ l.length }}{{ s.length }}{{ d.constructor }}{{ d.__proto__ }}{{ l.__len__ }}
{{ s | constructor }}
{{ 'a' + 1 ~ 2 }} {{ 1 ~ 2 * 3 }} {{ -2 ** 2 }} {{ 2 ** 3 ** 2 }} {{ -1 | abs }} {{ not 1 == 2 }} {{ 1 < 2 < 2 }}
{{ 7 // -2 }} {{ -7 % 3 }} {{ 7.5 // 2 }} {{ 4 / 2 }} {{ 2 ** -1 }} {{ big * big }} {{ 0x_f + 1_0 }} {{ 1e16 }}
{{ [0.1, 0.2, 0.3] | sum }} {{ {1: 'a', 1.0: 'b', true: 'c'} }} {{ {(1, 'a'): 2}[1, 'a'] }} {{ 1, 2 }}
{{ 6 is divisibleby 3 }} {{ n is sameas none }} {{ 1 is not in l }} {{ 1 is eq 1 and yes }} {{ n is none | string }}
{{ ' 1_0 ' | int }} {{ '1e2' | int }} {{ '٤٢' | int }} {{ 'nan' | int(7) }} {{ '-inf' | float }} {{ '0x1' | float }}
{{ '\x41\101\u00e9\U0001F600\q\'\\' "\é" }}
{{ '<' + (d | tojson | safe) }} {{ '<' ~ ('<' | safe) }} {{ '<' | e | e }}
{{ {'a': {'b': 1}} }}{{ '}}' }}
{{ d | tojson(indent=2, sort_keys=true) }}{{ d | tojson(separators=(',', ':')) }}{{ {1: 2, none: 3} | tojson }}
{{ 'ᾳᾲ ŉa'.title() }} {{ 'აა' | capitalize }} {{ "it's a-b (c)" | title }} {{ "it's a-b".title() }} {{ 'ΑΣ' | capitalize }}
{{ '%(a)s %%' % {'a': u} }} {{ '{a}{{}}{0}'.format(1, a=n) }}
{{ raise_exception('refused') }}
""".strip().splitlines()
