// At each line of its input, keeps 200 Inflaters that it never ends. Each holds some of zlib's memory.
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.zip.Inflater;

public class Inflaters {
    static final ArrayList<Inflater> open = new ArrayList<>();

    static void openArchive() {
        open.add(new Inflater());
    }

    public static void main(String[] arguments) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in));
        // The JIT compiles what is called often.
        for (int request = 0; request < 1000; request++) {
            openArchive();
            open.remove(0).end();
        }
        System.out.println("ready");
        while (input.readLine() != null) {
            for (int request = 0; request < 200; request++) openArchive();
            System.out.println("ok");
        }
    }
}
