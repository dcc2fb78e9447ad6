import java.net.URI;

/** Prints what is at each URL. */
public class Fetch {
    public static void main(String[] urls) throws Exception {
        for (String url : urls) {
            URI.create(url).toURL().openStream().transferTo(System.out);
        }
    }
}
