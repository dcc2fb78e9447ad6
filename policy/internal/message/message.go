// Package message keeps what errors and verdicts repeat of a user's text short and safe to print.
package message

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Printable keeps a file's contents from acting on a terminal.
func Printable(s string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case r == '\t' || r == '\n':
			return ' '
		case !unicode.IsPrint(r):
			return utf8.RuneError
		}
		return r
	}, s)
}

// MaxProblems is how many problems one error shows.
const MaxProblems = 50

const (
	maxQuoted = 200 // bytes of the user's text repeated in a message
	maxListed = 12  // alternatives offered in a message
)

// Join makes one error of the first [MaxProblems], and counts the rest.
func Join(errs []error) error {
	if more := len(errs) - MaxProblems; more > 0 {
		errs = append(errs[:MaxProblems], fmt.Errorf("and %d more problems", more))
	}
	return errors.Join(errs...)
}

// Quote makes the user's text safe and short enough for a message.
func Quote(s string) string {
	if len(s) > maxQuoted {
		return strconv.Quote(s[:maxQuoted]) + "..."
	}
	return strconv.Quote(s)
}

// List writes alternatives for a message.
func List[T any](items []T) string {
	if len(items) == 0 {
		return "none"
	}
	var words []string
	for _, item := range items[:min(len(items), maxListed)] {
		words = append(words, fmt.Sprint(item))
	}
	if more := len(items) - maxListed; more > 0 {
		words = append(words, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(words, ", ")
}
