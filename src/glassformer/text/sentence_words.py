"""The words that tell whether a full stop ends a sentence, in some widely written languages.

All are in small letters. A word that is common in another of these languages is left out.
"""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ABBREVIATIONS = _words(
    """
    mr mrs ms messrs dr drs prof rev hon gov sen gen col capt lt sgt jr sr st mt ft ave blvd rd
    inc ltd co corp bros dept univ vs etc cf al approx esp incl ph
    jan feb apr aug sept oct okt nov dec dez
    hr fr frl hl str nr bzw ca vgl ggf evtl usw inkl exkl zzgl bzgl bspw sog geb gest mio mrd jh
    einschl insb allg dipl ing abb bd hrsg
    mme mlle mm mgr ste env sra srta dra dña ud uds av avda pág sig dott avv ecc dhr mevr bijv
    гг ул им проф см стр тыс млн млрд руб др
    """
)
# These are abbreviations before a number, and elsewhere words of their own.
BEFORE_NUMBERS = _words("no nos fig figs vol pp ch sec art eq tab abs kap tel mar jun jul sep")

# German writes an ordinal with a full stop, and the noun that follows with a capital.
BEFORE_ORDINALS = _words(
    """
    der die das den dem des am im vom zum zur beim ins ans aufs ab seit jeden jedem jeder jedes
    ein eine einen einem einer eines sein seine seinen seinem seiner seines
    ihr ihre ihren ihrem ihrer ihres mein meine meinen meinem meiner dein deinen deinem
    unser unsere unseren unserem unserer
    """
)
AFTER_ORDINALS = _words(
    """
    januar jänner februar märz april mai juni juli august september oktober november dezember
    jan feb aug sept okt nov dez jahrhundert jahrhunderts jh klasse platz stock etage auflage
    geburtstag liga bundesliga und oder bis
    """
)

# With a capital, one of these opens a sentence even after an abbreviation.
OPENERS = _words(
    """
    a an the this that these those i he she it we you they there his her our my their
    but and then however what why how when where if in
    der die das ein eine einer er sie es wir ich ihr dann danach aber doch dort im
    les un une il ils elle elles nous je ce mais los las una ella pero
    он она они мы это но
    """
)
