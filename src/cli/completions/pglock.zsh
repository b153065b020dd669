#compdef pglock
_pglock() {
  local -a valued=(%VALUED%) keys=(%KEYS%) described=(
%OPTIONS%
  )
  local index word option has_key command
  for ((index = 2; index < CURRENT && ! command; index++)); do
    word=$words[index]
    if [[ -n $option ]]; then
      option=
    elif [[ $word == -- && -n $has_key ]]; then
      command=$((index + 1))
    elif [[ $word == -[^0-9]* ]]; then
      ((${valued[(Ie)$word]})) || { [[ $word != --* ]] && ((${valued[(Ie)-$word[-1]]})) } && option=$word
    elif [[ -n $has_key ]]; then
      command=$index
    else
      has_key=yes
    fi
  done
  [[ -z $command && -z $option && -n $has_key && $PREFIX != -* ]] && command=$CURRENT

  if [[ -n $command ]]; then
    shift $((command - 1)) words
    ((CURRENT -= command - 1))
    _normal
  elif [[ $option == --log ]]; then
    _files
  elif [[ -z $option && $PREFIX == -* ]]; then
    _describe -t options option described
  elif [[ -z $option || $option == --also ]]; then
    compadd -- ${keys:#*:}
    compadd -S '' -- ${(M)keys:#*:}
  fi
}

if [[ $funcstack[1] == _pglock ]]; then _pglock "$@"; else compdef _pglock pglock; fi
