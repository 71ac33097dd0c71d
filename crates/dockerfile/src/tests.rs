use crate::*;

fn variables(pairs: &[(&str, &str)]) -> Variables {
    pairs.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect()
}

/// Returns the actions of the last stage, evaluated on a base image that sets `PATH`.
fn evaluate(text: &str, args: &[(&str, &str)]) -> Result<Vec<Action>, Error> {
    let file = Dockerfile::parse(text, &variables(args))?;
    let steps =
        file.steps(file.target(None)?, &mut Scope::new(variables(&[("PATH", "/bin")]), None))?;
    Ok(steps.into_iter().map(|step| step.action).collect())
}

fn actions(body: &str) -> Vec<Action> {
    evaluate(&format!("FROM a\n{body}"), &[]).unwrap()
}

fn script(body: &str) -> String {
    let [Action::Run { argv, .. }] = &actions(body)[..] else { panic!("not one RUN") };
    argv.last().unwrap().clone()
}

#[test]
fn how_a_file_was_saved_makes_no_difference() {
    let clean = "FROM a AS b\nENV A=1 \\\n  B=2\nRUN cat <<EOF >f\nline\nEOF\nCOPY x y\n";
    let spaced =
        clean.replace("\nRUN", "\n\n  # note\n\t\n  RUN").replace("\\\n", "\\ \n\n# note\n");
    let lower = ["FROM", "AS", "ENV", "RUN", "COPY"]
        .iter()
        .fold(clean.to_owned(), |it, word| it.replace(word, &word.to_lowercase()));
    for text in
        [format!("\u{feff}{}", clean.replace('\n', "\r\n")), spaced, lower, clean.trim().into()]
    {
        assert_eq!(evaluate(&text, &[]), evaluate(clean, &[]), "{text:?}");
    }
    assert_eq!(evaluate(clean, &[]).unwrap().len(), 3);
}

#[test]
fn words_expand_as_docker_expands_them() {
    for (written, value) in [
        (r"$PATH:${PATH}x$NONE", "/bin:/binx"),
        (r#"'$V' "$V"\ \$V"#, "$V a.b.c $V"),
        (r#""a\"\n$(b) $""#, r#"a"\n$(b) $"#),
        ("${NONE:-${V}}${EMPTY:-x}${EMPTY-y}", "a.b.cx"),
        ("${V:+x}${EMPTY:+y}${EMPTY+z}", "xz"),
        ("${V#*.} ${V##*.} ${V%.*} ${V%%.*}", "b.c c a.b a"),
        ("${V/./-} ${V//./}", "a-b.c abc"),
    ] {
        let set = actions(&format!("ENV V=a.b.c EMPTY=\nENV IT {written}")).pop();
        assert_eq!(set, Some(Action::Env(variables(&[("IT", value)]))), "{written}");
    }
}

#[test]
fn one_env_sees_only_earlier_ones() {
    let set = actions("ENV A=1\nENV A=2 B=$A C=\"x y\"").pop();
    assert_eq!(set, Some(Action::Env(variables(&[("A", "2"), ("B", "1"), ("C", "x y")]))));
}

#[test]
fn an_argument_reaches_a_stage_only_once_declared_and_never_beats_env() {
    let text = "ARG G=global HIDDEN=1\nFROM a\nARG G GIVEN=no PATH=/no UNSET TARGETARCH\nRUN x";
    let given = [("GIVEN", "yes"), ("OTHER", "no"), ("HTTP_PROXY", "p")];
    let [Action::Run { args, .. }] = &evaluate(text, &given).unwrap()[..] else {
        panic!("not one RUN")
    };
    assert_eq!(
        *args,
        variables(&[
            ("G", "global"),
            ("GIVEN", "yes"),
            ("HTTP_PROXY", "p"),
            ("TARGETARCH", "amd64")
        ])
    );
}

#[test]
fn here_documents_are_found_wherever_a_shell_would_find_them() {
    assert_eq!(script("RUN <<EOF\n# kept\na \\\n\nEOF"), "# kept\na \\\n\n");
    assert_eq!(
        script("RUN cat >f << 'A' && b <<-B\n$x\nA\n\ty\n\tB"),
        "cat >f << 'A' && b <<-B\n$x\nA\ny\nB"
    );
    assert_eq!(script("RUN <<EOF\n#!/usr/bin/python3\nEOF"), "#!/usr/bin/python3\n");
    for plain in [r#"a "\"<<b" '<<c'"#, "a $((1 << b))", "a <<<b", r"a \<<b"] {
        assert_eq!(script(&format!("RUN {plain}")), plain);
    }
}

#[test]
fn a_copied_here_document_expands_unless_its_name_is_quoted() {
    let content = |action: &Action| match action {
        Action::Copy(Copy { files: Files::Text { content, .. }, .. }) => content.clone(),
        other => panic!("{other:?}"),
    };
    let copies = actions("COPY <<A <<'B' /to\n'$PATH' \\$x\\n\nA\n$PATH\nB");
    assert_eq!(Vec::from_iter(copies.iter().map(content)), ["'/bin' $x\\n\n", "$PATH\n"]);
}

#[test]
fn only_the_stages_that_the_target_needs_count() {
    let text = "ARG V=1\nFROM a:$V AS One\nCOPY src/*.c /\nFROM unused\nCOPY . .\nFROM scratch\nCOPY --from=one a b\nCOPY --from=c a b";
    let file = Dockerfile::parse(text, &Variables::new()).unwrap();
    assert_eq!(file.needs(2).unwrap(), (vec![0, 2], vec!["c".into(), "a:1".into()]));
    let [only] = &file.context_needed(2).unwrap()[..] else { panic!("not one pattern") };
    assert_eq!(["src/a.c", "src/a.h", "a.c"].map(|path| only.covers(path)), [true, false, false]);
    assert_eq!(file.target(Some("ONE")), Ok(0));
}

#[test]
fn what_cannot_be_done_is_named_with_its_line() {
    for (instruction, named) in [
        ("RUM x", "RUM is not an instruction"),
        ("ONBUILD RUN x", "ONBUILD is not supported"),
        ("RUN --mount=type=secret,id=a x", "--mount=type=secret,id=a is not supported"),
        ("RUN --network=none x", "--network=none"),
        ("COPY --parents a b", "--parents"),
        ("COPY --chmod=u+x a b", "octal"),
        ("COPY --from=1 a b", "1 is not an earlier stage"),
        ("COPY a", "a source and a destination"),
        ("ADD https://a.test/b /", "from a URL"),
        ("FROM --platform=linux/arm64 a", "linux/arm64"),
        ("RUN cat <<EOF", "EOF has no end"),
        ("ENV A=\"b", "quote is not closed"),
        ("ENV A=${B:?give it}", "B is not set: give it"),
        ("WORKDIR", "needs an argument"),
        ("SHELL bash -c", "JSON list"),
    ] {
        let error = evaluate(&format!("FROM a\n\n{instruction}"), &[]).unwrap_err().to_string();
        assert!(error.starts_with("line 3: ") && error.contains(named), "{error}");
    }
}

#[test]
fn the_last_rule_that_covers_a_path_decides_whether_it_is_ignored() {
    let ignore = Ignore::parse(
        "\u{feff}# a\r\n/build/\r\n\r\n**/*.pyc\r\n*.md\r\n!README.md\r\n!build/keep\r\nlogs/**",
    )
    .unwrap();
    for path in ["build", "build/a/b", "a.pyc", "a/b/c.pyc", "a.md", "logs/a"] {
        assert!(ignore.ignores(path), "{path}");
    }
    for path in ["# a", "src/build", "docs/a.md", "README.md", "build/keep/a", "logs"] {
        assert!(!ignore.ignores(path), "{path}");
    }
    assert_eq!(["build", "logs"].map(|path| ignore.has_exception_in(path)), [true, false]);
}
