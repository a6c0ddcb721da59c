# Turns the --help of a program, followed by those of its commands, into one manual page.
# Variables: program, version, summary.

function escaped(text) {
    gsub(/\\/, "\\e", text)
    gsub(/-/, "\\-", text)
    sub(/^ +/, "", text)
    return "\\&" text
}

function heading(title) {
    print (commands ? ".SS " title : ".SH " toupper(title))
    section = title
}

BEGIN {
    printf ".TH %s 1 \"\" \"onnx-fuse %s\" \"User Commands\"\n.nh\n.ad l\n", toupper(program), version
    printf ".SH NAME\n%s \\- %s\n", program, summary
    commands = -1
}

/^Usage:$/ {
    if (++commands) {
        getline
        print ".SH " toupper($1 " " $2)
        print ".B " escaped($0)
        section = "Synopsis"
    } else {
        heading("Synopsis")
    }
    next
}

/^[A-Z][a-z ]*:$/ { heading(substr($0, 1, length($0) - 1)); next }

/^$/ {
    if (section == "Synopsis")
        heading("Description")
    else if (section == "Description")
        print ".PP"
    next
}

section == "Synopsis" { print ".B " escaped($0) "\n.br"; next }
section == "Description" { print escaped($0); next }
section == "Examples" && /^  # / { print ".TP\n" escaped(substr($0, 5)) ":"; next }
section == "Examples" { print ".B " escaped($0) "\n.br"; next }

# The rest are lists: a term, then its meaning after two spaces or on indented lines.
/^  [^ ]/ {
    split(substr($0, 3), parts, /  +/)
    print ".TP\n.B " escaped(parts[1])
    if (parts[2] != "")
        print escaped(parts[2])
    next
}

{ print escaped($0) }

END { print ".SH SEE ALSO\n.BR " (program == "onnx-fuse" ? "onnx-run" : "onnx-fuse") " (1)" }
