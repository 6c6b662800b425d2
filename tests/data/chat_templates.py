"""A template for each odd thing that real ones do. What is between « and » is what the assistant says."""

BODY = (
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<|call|>{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
)
TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson(indent=1) }}<|done|>\n{% endif %}"
OTHER = "<|turn|>{{ m.role }}\n{{ m.content }}<|done|>\n"
PROMPT = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
ANSWER_ALONE = "{{ m.content.split('</think>')[-1] }}" + BODY.partition("{{ m.content }}")[2] + "<|done|>"
WHOLE_ONLY = "{{ raise_exception('End with an answer') if messages[-1].role != 'assistant' }}"
CHECK = "{% for m in messages %}{{ raise_exception('No role') if not m.role }}  {% endfor %}"


def turn(said=BODY + "<|done|>", header="<|turn|>assistant\n", after="\n", other=OTHER):
    return f"{{% if m.role == 'assistant' %}}{header}«{said}»{after}{{% else %}}{other}{{% endif %}}"


def loop(body, before="", after=PROMPT, over="m in messages"):
    return f"{{{{ bos_token }}}}{TOOLS}{before}{{% for {over} %}}{body}{{% endfor %}}{after}"


TEMPLATES = {
    "plain": loop(turn()),
    "plain_end_marker": loop(turn(BODY + "[over]")),
    "blank_line_ends_a_turn": loop(turn(BODY + "{{ '\\n\\n' }}", after="")),
    "no_generation_prompt": loop(turn(header="Assistant says: "), after=""),
    "space_and_no_header": loop(turn(" " + BODY + "</s>", "", "", "[INST] {{ m.content }} [/INST]"), after=""),
    "header_ends_the_turn_before": loop(turn(header="", other=OTHER + "<|bot|>"), after=""),
    "next_header_ends_the_answer": loop(turn(after="{{ '<|you|>' if not loop.last }}")),
    "marker_opens_the_next_turn": loop(
        "{{ '«<|done|>»' if not loop.first and loop.previtem.role == 'assistant' }}"
        + turn(BODY, after="", other="<|you|>{{ m.content }}"),
        after="{{ '«<|done|>»' if messages[-1].role == 'assistant' }}" + PROMPT,
    ),
    "numbered_headers": loop(
        turn(header="[{{ loop.index }}] Answer: "),
        after="{% if add_generation_prompt %}[{{ messages | length + 1 }}] Answer: {% endif %}",
    ),
    "drops_earlier_reasoning": loop(
        turn(
            "{% if loop.last %}"
            + BODY
            + "{% else %}"
            + BODY.replace("m.reasoning_content }}", "false }}").replace(
                "m.content", "m.content.split('</think>')[-1] | trim"
            )
            + "{% endif %}<|done|>"
        )
    ),
    "prompt_opens_the_reasoning": loop(
        turn("{{ m.reasoning_content }}</think>" + BODY.partition("}}")[2] + "<|done|>", "<|turn|>assistant\n<think>"),
        after=PROMPT.replace("\n", "\n<think>"),
    ),
    "last_turn_ends_differently": loop(turn(BODY + "{{ '<|stop|>' if loop.last else '<|done|>' }}")),
    "end_token_after_all": loop(
        turn(after="{{ '«\\n»' if loop.last else '\\n' }}"),
        after="{% if add_generation_prompt %}<|turn|>assistant\n{% else %}«</s>»{% endif %}",
    ),
    "moves_the_system_prompt": loop(
        "{% if m.role == 'system' %}{% continue %}{% endif %}"
        + turn(other="{{ messages[0].content if messages[0].role == 'system' and loop.revindex <= 2 }}" + OTHER)
    ),
    "refuses_a_conversation_cut_short": loop(turn(), WHOLE_ONLY),
    "counts_through_the_messages": loop("{% set m = messages[i] %}" + turn(), over="i in range(messages | length)"),
    "turn_in_a_macro": loop("{{ write(m) }}", "{% macro write(m) %}" + turn() + "{% endmacro %}"),
    "loop_in_a_macro": "{% macro write() %}" + loop(turn()) + "{% endmacro %}{{ write() }}",
    "copies_the_messages": loop(
        turn(),
        "{% set ns = namespace(all=[]) %}"
        "{% for m in messages %}{% set ns.all = ns.all + [dict(m, content=m.content | trim)] %}{% endfor %}",
        over="m in ns.all",
    ),
    "builds_the_text_in_a_namespace": loop(
        "{% set one %}" + turn() + "{% endset %}{% set ns.text = ns.text + one %}",
        "{% set ns = namespace(text='') %}",
        "{{ ns.text }}" + PROMPT,
    ),
    "writes_the_question_with_the_answer": loop(
        "{% if m.role == 'assistant' and loop.previtem.role == 'user' %}<|you|>{{ loop.previtem.content }}{% endif %}"
        + turn(other="{% if m.role != 'user' %}" + OTHER + "{% elif loop.last %}<|you|>{{ m.content }}{% endif %}")
    ),
    "writes_results_with_the_call": loop(
        turn(
            after="{% for r in messages[loop.index : loop.index + m.tool_calls | default([]) | length] %}"
            "<|result|>{{ r.content }}{% endfor %}",
            other="{% if m.role != 'tool' %}" + OTHER + "{% endif %}",
        )
    ),
    "checks_the_messages_in_indented_loops": loop(turn(), CHECK, PROMPT + CHECK),
    "closes_the_results_before_the_header": loop(
        turn(header="{{ '<|/results|>' if loop.previtem.role == 'tool' }}<|turn|>assistant\n")
    ),
    "moves_the_tools_into_the_last_turn": loop("{{ tools | tojson if tools and loop.last }}" + turn()),
    "reminds_before_the_last_turn": loop(
        "{{ 'Be kind.' if loop.last and m.role == 'assistant' }}" + turn(),
        after=PROMPT.replace("<|turn|>", "Be kind.<|turn|>"),
    ),
    "each_turn_opens_the_next": loop(
        turn(header="", after="\nYou: ", other="{{ m.content }}\nMe: "), before="You: ", after=""
    ),
    "no_marker_after_the_last_answer": loop(turn(BODY + "{{ '<|done|>' if not loop.last }}", after="")),
    "writes_the_last_turn_after_the_loop": loop(
        turn(ANSWER_ALONE), over="m in messages[:-1]", after="{% set m = messages[-1] %}" + turn() + PROMPT
    ),
    "joins_strings_in_a_namespace": loop(
        "{% macro write(m) %}" + turn() + "{% endmacro %}{% set ns.text = ns.text ~ write(m) %}",
        WHOLE_ONLY + "{% set ns = namespace(text='') %}",
        "{{ ns.text }}" + PROMPT,
    ),
    "renames_the_roles": loop(
        "{% set m = dict(each, role='assistant' if each.role == 'model' else each.role) %}" + turn(),
        WHOLE_ONLY + "{% set ns = namespace(all=[]) %}{% for m in messages %}"
        "{% set ns.all = ns.all + [dict(m, role='model' if m.role == 'assistant' else m.role)] %}{% endfor %}",
        over="each in ns.all",
    ),
    "writes_capitals": loop(turn(BODY.replace("m.content", "m.content | upper") + "<|done|>")),
}


def unmarked(template):
    return template.replace("«", "").replace("»", "")
