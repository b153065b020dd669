# shellcheck shell=bash
_pglock() {
  local current=${COMP_WORDS[COMP_CWORD]} valued='%VALUED%' keys='%KEYS%' options='
%OPTIONS%'
  local index word option='' has_key='' command=''
  # Readline splits words at @, : and =, so the pieces of a word are joined again.
  local line=${COMP_LINE:0:COMP_POINT} words
  read -ra words <<<"$line"
  [[ $line != *[[:space:]] ]] || words+=('')
  local whole=${words[${#words[@]} - 1]}

  for ((index = 1; index < ${#words[@]} && ! command; index++)); do
    word=${words[index]}
    if [[ -n $option ]]; then
      ((index == ${#words[@]} - 1)) || option=''
    elif ((index == ${#words[@]} - 1)); then
      [[ -z $has_key || $word == -* ]] || command=$index
    elif [[ $word == -- && -n $has_key ]]; then
      command=$((index + 1))
    elif [[ $word == -[!0-9]* ]]; then
      [[ " $valued " != *" $word "* && ($word == --* || " $valued " != *" -${word: -1} "*) ]] || option=$word
    elif [[ -n $has_key ]]; then
      command=$index
    else
      has_key=yes
    fi
  done

  COMPREPLY=()
  if [[ -n $command ]] && ((command == ${#words[@]} - 1)); then
    mapfile -t COMPREPLY < <(compgen -c -- "$current")
  elif [[ -n $command ]] && declare -F _command_offset >/dev/null; then
    _command_offset $((command + COMP_CWORD + 1 - ${#words[@]}))
  elif [[ -n $command || $option == --log ]]; then
    compopt -o default 2>/dev/null
  elif [[ -z $option && $whole == -* ]]; then
    mapfile -t COMPREPLY < <(compgen -W "$options" -- "$whole")
  elif [[ -z $option || $option == --also ]]; then
    mapfile -t COMPREPLY < <(compgen -W "$keys" -- "$whole")
    [[ ${COMPREPLY[0]:-} != *: ]] || compopt -o nospace 2>/dev/null
  fi
  return 0
}
complete -F _pglock pglock
