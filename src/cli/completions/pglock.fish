# Prints the words of the command so far. Fails if it has not begun, with 2 if the key has been given.
function __pglock_command
    set -l words (commandline -opc)[2..-1]
    set -l result 1
    while set -q words[1]
        set -l word $words[1]
        if test $result = 2; and test "$word" = --
            string escape -- $words[2..-1]
            return 0
        else if string match -qr -- '^-[^0-9]' $word
            if contains -- (string replace -r -- '^-[^-]*([^-])$' '-$1' $word) %VALUED%
                set -e words[1]
                set -q words[1]; or return 3
            end
        else if test $result = 2
            string escape -- $words
            return 0
        else
            set result 2
        end
        set -e words[1]
    end
    return $result
end

function __pglock_operands
    set -l words (__pglock_command)
    switch $status
        case 1
            string split ' ' -- '%KEYS%'
        case 0 2
            set -l line (string join -- ' ' $words (commandline -ct))
            string match -q -- '-*' "$line"; or complete "--do-complete=$line"
    end
end

complete -c pglock -f -a '(__pglock_operands)'
%OPTIONS%
