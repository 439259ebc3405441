"""Small chat templates, each with the habits of a family of real ones."""

from dataclasses import replace

from twins import small_tokenizer

SPECIALS = ["<|open|>", "<|close|>", "<|call|>", "<|args|>", "<|pad|>"]

# As Qwen3's: only answers after the last question keep their thought, and the last always has one.
REWRITING = r"""
{%- if tools %}<|open|>tools {{ tools | tojson }}<|close|>{% endif %}
{%- set found = namespace(question=0) %}
{%- for m in messages %}
    {%- if m.role == 'user' and not m.content.startswith('<result>') %}
        {%- set found.question = loop.index %}
    {%- endif %}
{%- endfor %}
{%- for m in messages %}
    {{- '<|open|>' + m.role + '\n' }}
    {%- set text, thought = m.content or '', m.reasoning_content or '' %}
    {%- if m.role == 'assistant' %}
        {%- if '</think>' in text %}
            {%- set thought = text.split('</think>')[0].replace('<think>', '').strip() %}
            {%- set text = text.split('</think>')[-1].lstrip() %}
        {%- endif %}
        {%- if loop.index > found.question and (thought or loop.last) %}
            {{- '<think>\n' + thought + '\n</think>\n\n' }}
        {%- endif %}
    {%- endif %}
    {{- text }}
    {%- for call in m.tool_calls or [] %}
        {{- '<use>' + call.function.name + call.function.arguments | tojson + '</use>' }}
    {%- endfor %}
    {{- '<|close|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|open|>assistant\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}
"""

# As DeepSeek-R1's: the prompt opens a thought, though no answer keeps one. A call needs null
# content and a string of arguments, and the answer to a result has no header.
FORGETTING = r"""
{{- bos_token }}
{%- for m in messages %}
    {%- if m.role == 'assistant' %}
        {%- if loop.previtem.role != 'tool' %}<|open|>Bot:{% endif %}
        {%- if m.content is none %}
            {%- for call in m.tool_calls %}
                {{- '<|call|>' + call.function.name + '<|args|>' + call.function.arguments }}
            {%- endfor %}
        {%- else %}{{ m.content.split('</think>')[-1] }}{% endif %}
        {{- eos_token }}
    {%- elif m.role == 'tool' %}<|open|>Result:{{ m.content }}<|close|>
    {%- else %}<|open|>Human:{{ m.content }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}
    {{- '<|open|>Bot:<think>\n' }}
{%- endif %}
"""

# As Mistral's: the system message joins the last question, if nothing follows that. The tools go
# before each question that equals the last, and a call's id must have nine characters.
MOVING = r"""
{%- set last = messages | selectattr('role', 'eq', 'user') | list | last %}
{%- for m in messages %}
    {%- if m.role == 'user' %}
        {%- if tools and m == last %}[TOOLS]{{ tools | tojson }}{% endif %}
        {{- '[INST]' }}
        {%- if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}
        {{- m.content }}[/INST]
    {%- elif m.tool_calls %}
        {%- for call in m.tool_calls %}
            {%- if call.id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}
            {{- '[CALL]' + call.function | tojson + call.id }}
        {%- endfor %}
        {{- eos_token }}
    {%- elif m.role == 'tool' %}[RESULT]{{ m.content }} {{ m.tool_call_id }}[/RESULT]
    {%- elif m.role == 'assistant' %}{{ m.content + eos_token }}
    {%- elif not loop.first %}{{ raise_exception('The system message comes first') }}
    {%- endif %}
{%- endfor %}
"""

# As gpt-oss's: a turn is several messages, a call has a closer of its own, only the first call is
# written, and reasoning is read from "thinking".
CHANNELS = r"""
{%- for m in messages %}
    {%- if m.thinking %}<|open|>assistant thinks<|args|>{{ m.thinking }}<|close|>{% endif %}
    {%- if 'tool_calls' in m %}
        {%- set call = m.tool_calls[0].function %}
        {{- '<|open|>assistant to ' + call.name + '<|args|>' + call.arguments | tojson }}<|call|>
    {%- else %}
        {{- '<|open|>' + m.role + ' says<|args|>' + m.content }}
        {{- eos_token if loop.last and m.role == 'assistant' else '<|close|>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|open|>assistant{% endif %}
"""

# As SmolLM2's: it knows of nothing but roles and their content.
PLAIN = r"""
{%- for m in messages %}{{ '<|open|>' + m.role + '\n' + m.content + '<|close|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|open|>assistant\n' }}{% endif %}
"""


def with_template(template):
    tokenizer = small_tokenizer()
    tokenizer.backend.add_special_tokens(SPECIALS)
    return replace(tokenizer, chat_template=template)


def conversation(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]
