package report

import "html/template"

// Styled returns the page's style sheet with more rules, for another page that should look
// like it, and a content security policy that admits that sheet and nothing else.
func Styled(more string) (sheet template.CSS, policy string) {
	return template.CSS(style + more), "default-src 'none'; style-src " + hashOf(style+more) + "; base-uri 'none'; form-action 'none'"
}
