"""Scripts of our own, each of which ends by launching `pretrain_gpt.py`, and a generator of more."""

import random

BESIDE = {
    "sizes.sh": 'WIDTH=64\nHERE=$(basename "${BASH_SOURCE[0]}")\n[ -n "$1" ] && return\nWIDTH=128\n',
    "inner.sh": 'torchrun pretrain_gpt.py "${SHOWN:-none}" "${HIDDEN:-none}" "$@"\n',
    "template.json": '{"a": SIZE, "b": SIZE}\n',
}
# `L` stands for the launch.
SCRIPTS = {
    "quotes": """A="a  b"; B=''; L $A "$A" '$A' $B "$B" "" x"$A"y x${A}y a\\ b "\\$A \\a \\"" $'a\\tb' a\\\nb""",
    "adjacent": 'A=1; B=2; C=3\nD=$A$B/x-$C.$A\nL $D $A$B-$C "$A"\'x\'$B/$C "$ 1" ${A}_x$',
    "defaults": 'E=; S=1; : "${N:=4}"; L ${U:-a b} "${U:-a b}" ${E:-e} ${E-f} '
    '${S:+--s $S} ${E:+no} $N ${U:-${V:-"p q"}}',
    "edits": "P=/a/b.c.d; N=1_0_0; L ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${N//_} ${N/_/-} ${P//\\//:} ${#P}",
    "arrays": 'A=(a "b c" # d\n e); A+=(f); A[1]=x; E=(); i=1; L "${A[@]}" "${E[@]}" "${A[*]}" '
    "${#A[@]} ${A[i+1]} ${A[-1]} $A ${!A[@]}",
    "array as text": 'A=(a b); A="${A[@]} c"; L $A "$(IFS=,; echo "${A[*]}")"',
    "associative": 'declare -A W=([1b]=2 ["7b"]=4); W[x]=5; S=7b; L ${W[$S]} ${W[x]} "${W[y]}"',
    "arithmetic": "a=7; b=a; let c=a*2 'd = 3'; ((a++)); ((a += 2)); e=$((++a))\n"
    "L $((-a/4)) $((-a%4)) $((2**3**2)) $((a>b?c:d)) $[a<<2] $((010+0x10+10#08)) $e $(expr $a \\* 2 + 1)",
    "calculators": """L $(echo "scale=3; 2/3*1.5" | bc) $(bc <<< "7/2+2^3") $(echo 1/8 | bc -l) """
    """$(echo "1.5^2 * 10^9" | bc) $(printf "%d-%s " 010 a 2 b) $(echo -e 'a\\tb')""",
    "branches": "N=2; E=\nif [ $N -gt 2 ]; then R=a; elif [[ $N == [12] && ! -n $E ]]; then R=b; else R=c; fi\n"
    '[ $E = 1 ] || S=gap; test "$N" != 2 -o -z "$E" && T=or; (( N > 1 )) && U=more; ON=true; if $ON; then V=on; fi\n'
    '[[ a* == "a*" && ab != "a*" ]] && W=quoted; [ ! \\( $N = 3 \\) ] && X=not; L $R $S $T $U $V $W $X',
    "case": "for S in 1.3B 7b x; do case $S in 1.3B|2B) R+=a;; [0-9]b) R+=b;; y) R+=c;; *) R+=d;; esac; done; L $R",
    "loops": 'D=; for i in {08..11} x{a,b} $(seq -w 9 10) $(seq 1 2 5); do [ $i = 09 ] && continue; D+=" $i"; done\n'
    'for ((i=0; i<9; i+=2)); do ((i > 5)) && break; D="$D $(printf "%03d" $i)"; done\n'
    "n=0; while [ $n -lt 3 ]; do n=$((n+1)); done; until ((n == 0)); do D+=$n; let n--; done; L $D",
    "functions": 'X=1; f() { local X=$1; shift; Y="$X $# $*"; return 1; Y=no; }\nfunction g { echo $(($1 * 2)); }\n'
    "f a b c || Z=failed; (X=2); X=3 true; L $X $Y $Z $(g 4) `g 5`",
    "options": "set -- --n 3 -v; while [[ $# -gt 0 ]]; do case $1 in --n) N=$2; shift 2;; *) V=$1; shift;; esac; done\n"
    "L $N $V",
    "source": 'source "$(dirname "$0")/sizes.sh" early; A=$WIDTH\nDIR=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)\n'
    ". $DIR/sizes.sh ''; L $A $WIDTH $HERE",
    "child": "export SHOWN=1; HIDDEN=2; srun bash inner.sh a 'b c'",
    "env": "nohup env HIDDEN=3 bash inner.sh",
    "documents": "N=2\nread -r -d '' A <<EOF || true\n  a $N \\\n  $((N*2)) \\$N \"q\"\nEOF\n"
    "B=$(cat <<-'EOF'\n\t$N\n\tEOF\n)\ncat > made.txt <<EOF\nx$N\nEOF\necho y >> made.txt\nL $A $B $(cat made.txt)",
    "read": 'while read -r w p; do D="${D}$w $p "; done <<EOF\n 1  a b \n\n2 c\nEOF\n'
    'IFS=, read -ra A <<< "x,,y z"; IFS=: read u v w <<< 3:d; L $D "${A[@]}" $u $v "$w"',
    "lists": 'printf \'1 a\\n2 b\' > list; while read l || [ -n "$l" ]; do D+=" $l"; done < list\n'
    'L $D $(< list) "$(cat list | xargs)"',
    "settings": "printf 'A=1\\nB=2\\n' > settings; export $(cat settings); L x$A y$B",
    "template": 'sed "s/SIZE/4/" template.json | sed -e s/SIZE/8/g > made.json; L $(cat made.json)',
    "eval": """A="--x 'a b'"; run_cmd="L $A \\$N"; N=3; echo $run_cmd >&2; eval $run_cmd 2>&1""",
    "bash -c": """export A="a b"; B=c; srun bash -c 'L $A "$A" '"$B"' $1' name first""",
    "piped job": "N=2\ncat <<EOF | sbatch\n#!/bin/bash\nM=$N\nL \\$M $N\nEOF",
    "written job": "cat > job.sh <<'EOF'\nL $1\nEOF\nbash job.sh a",
    "comments": "L a \\\n  `# why` \\\n  b#c 2>/dev/null d # e",
    "printf -v": 'printf -v D "%02d" 3; L $D',
    "declared in a sourced file": "A=old; echo 'declare -a A=(new b)' > made.sh; source made.sh; L ${A[@]}",
    "declared in a child": "A=1; echo 'declare A=2' > made.sh; f() { bash made.sh; }; f; L $A",
    "set": "set a b; set -e; L $1 $2",
    "tee": "echo a > made.txt; A=$(echo b | tee -a made.txt); L $A $(cat made.txt)",
}


def generated(seed):
    rng = random.Random(seed)

    def pick(*forms):
        return rng.choice(forms)

    def number(depth=0):
        if depth > 2 or rng.random() < 0.3:
            return pick("m", "$n", "${m}", "${#a[@]}", str(rng.randrange(20)))
        one = number(depth + 1)
        other = number(depth + 1)
        symbol = pick("+", "-", "*", "&&", "||")
        compared = f"({one} {pick('<', '>=', '==', '!=')} {other})"
        chosen = f"({one} ? {other} : 2) % 7"
        return pick(f"{one} {symbol} {other}", f"({one} {symbol} {other})", compared, f"{one} / 3", f"!{one}", chosen)

    def word():
        def piece():
            name = pick("x", "y")
            edit = pick("", "", ":-d e", ":+p", "%.*", "##*/", "//a/b")
            form = pick(f"${{{name}{edit}}}", f"${name}/", "$n-", "${a[@]}", "${a[1]}", f"$(({number()}))", "$(f $x)")
            return pick(form, form, f'"{form}"', f'"a {form}"', "'s $x'", "a.b", "--k=", "/")

        return "".join(piece() for _ in range(rng.randint(1, 3)))

    def condition():
        one = pick('[ -z "$x" ]', '[ "$x" = "$y" ]', "[ $n -lt $m ]", "[[ $y == *a* ]]", f"(( {number()} ))", "false")
        return pick(one, one, f"! {one}", f'{one} && [ -n "$y" ]', f"{one} || [[ $m -ge 3 ]]")

    def statement(depth=0):
        if depth > 1 or rng.random() < 0.6:
            numeric = f"{pick('m', 'n')}=$((({number()}) % 50))"
            return pick(f"x={word()}", f"y+={word()}", f"a+=({word()})", f"a=({word()} {word()})", "x=", numeric)
        one = statement(depth + 1)
        other = statement(depth + 1)
        return pick(
            f"if {condition()}; then {one}; else\n{other}\nfi",
            f"{condition()} && {one}",
            f"for i in 1 2; do {one}; done",
            f'case "$x" in a*|"") {one};; *) {other};; esac',
            f"( {one} )",
        )

    lines = ["x=a/b.c; y='p q'; m=3; n=8; a=(u 'v w')", 'f() { echo "$1:$#"; }', *(statement() for _ in range(6))]
    return "\n".join([*lines, f'L {word()} "$x" $y "${{a[@]}}" $m $n'])


def undecided(seed):
    """Flags that may depend on $U, which is 1 or 2."""
    rng = random.Random(seed)

    def statement(depth=0):
        flag = rng.choice(["--swiglu", "--bf16", "--seed $N", "--seed 3", "--lr 0.1", "--lr 0.2"])
        if depth > 1 or rng.random() < 0.55:
            plain = [f'A="$A {flag}"', f'A="{flag} $A"', f'A="{flag}"', f"B+=({flag})", "B=()", "N=1", "N=$((N+1))"]
            return rng.choice([*plain, "N=${N:-4}", *["return"] * depth])
        one = statement(depth + 1)
        other = statement(depth + 1)
        test = rng.choice(['[ "$U" = 1 ]', "[[ $U -gt 1 ]]", "(( N > 1 ))", '[ -z "$A" ]', "[[ $A == *bf16* ]]"])
        return rng.choice(
            [
                f"if {test}; then {one}; else {other}; fi",
                f"{test} && {one}",
                f"case $U in 1) {one};; 2) {other};; *) exit 1;; esac",
                f"for i in 1 2; do {test} && continue; {one}; done",
            ]
        )

    body = "\n".join(statement() for _ in range(4))
    return f'A=; B=(); N=2\nf() {{\n{body}\n}}\nf\nL --num-layers $N $A "${{B[@]}}"'
